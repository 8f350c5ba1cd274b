// Turns one status into the rows of the table of circuits.

import { MODES, join, named, steering, who } from "./words.js";

/** @import {Address, Circuit, Status, Upstream} from "./api.js" */
/**
 * A line of the table of circuits. `target` is what its page and its commands name.
 * @typedef {{key: string, kind: string, name: string, detail: string, target?: string, who?: string,
 *   circuit?: Circuit & {refusing?: boolean, isFailed?: boolean}, mode?: string, stopped?: number, would?: number}} Row
 */

/** @param {Circuit & {refusing?: boolean}} circuit */
export function hasTripped({ state, refusing }) {
  return state !== "closed" || refusing === true;
}

/** @param {string} parent The key of the row above it. @param {Address} it @returns {Row[]} */
function addressRows(parent, it) {
  const key = `${parent} ${it.address} ${who(it)}`;
  const counts = who(it) ? {} : { stopped: it.refused, would: it.would_refuse };
  const backends = (it.backends?.failed ?? []).map((backend) => {
    const { address: target, names } = backend;
    return { key: `${key} ${target}`, kind: "backend", name: named(target, names), detail: "a backend", target, who: who(it), circuit: { ...backend, isFailed: true } };
  });
  const name = named(it.address, it.names);
  return [{ key, kind: "address", name, detail: join([who(it), steering(it)]), target: it.address, who: who(it), circuit: it, ...counts }, ...backends];
}

/** @param {Upstream} upstream @returns {Row[]} */
function upstreamRows({ name, listen, mode, stopped, would_stop, endpoints }) {
  const detail = listen ? `proxy ${listen}` : "";
  const below = endpoints.flatMap((it) => {
    const target = `${name}:${it.url}`;
    const notes = [it.pool === "fallback" && join(["fallback", it.active && "in use"]), mode === "mixed" && !it.enabled && "not enabled", it.dns];
    const row = { key: target, kind: "endpoint", name: it.url, detail: join(notes), target, circuit: it };
    return [row, ...it.addresses.flatMap((address) => addressRows(target, address))];
  });
  return [{ key: name, kind: "upstream", name, detail, target: name, mode: MODES[mode], stopped, would: would_stop }, ...below];
}

/** Each upstream's rows, in an order that no circuit's state changes. @param {Status} status @returns {Row[]} */
export function circuitRows({ upstreams, discovered, unlisted }) {
  const head = { key: "(discovered)", kind: "upstream", name: "Discovered", detail: "not in the config", mode: unlisted && MODES[unlisted.mode] };
  const rest = discovered.length > 0 ? [head, ...discovered.flatMap((it) => addressRows(head.key, it))] : [];
  return [...upstreams.flatMap(upstreamRows), ...rest];
}
