// Turns one status into the lists that the first page shows, so that they cannot disagree.

import { MODES, count, join, named, steering, who } from "./words.js";

/** @import {Address, Caller, Circuit, Endpoint, Status, Upstream} from "./api.js" */
/**
 * A line of the table of circuits. `target` is what its page and its commands name.
 * @typedef {{key: string, kind: string, name: string, detail: string, target?: string, who?: string,
 *   circuit?: Circuit & {refusing?: boolean}, mode?: string, stopped?: number, would?: number}} Row
 * Something that is down, with what happens to its callers and who they are.
 * @typedef {{key: string, name: string, target: string, circuit: Circuit, effect: string, hurt: Caller[],
 *   isOver?: boolean}} Outage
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
    return { key: `${key} ${target}`, kind: "backend", name: named(target, names), detail: "a backend", target, who: who(it), circuit: backend };
  });
  const name = named(it.address, it.names);
  return [{ key, kind: "address", name, detail: join([who(it), steering(it)]), target: it.address, who: who(it), circuit: it, ...counts }, ...backends];
}

/** @param {Upstream} upstream @returns {Row[]} */
function upstreamRows({ name, listen, mode, safety, endpoints }) {
  const detail = listen ? `proxy ${listen}, ${endpoints.filter((it) => it.active).length} of ${endpoints.length} in use` : "";
  const below = endpoints.flatMap((it) => {
    const target = `${name}:${it.url}`;
    const notes = [it.pool === "fallback" && join(["fallback", it.active && "in use"]), mode === "mixed" && !it.enabled && "not enabled", it.dns];
    const row = { key: target, kind: "endpoint", name: it.url, detail: join(notes), target, circuit: it };
    return [row, ...it.addresses.flatMap((address) => addressRows(target, address))];
  });
  return [{ key: name, kind: "upstream", name, detail, target: name, mode: MODES[mode], stopped: safety.stopped, would: safety.would_stop }, ...below];
}

/** Each upstream's rows, in an order that no circuit's state changes. @param {Status} status @returns {Row[][]} */
export function groups({ upstreams, discovered, unlisted }) {
  const counts = unlisted && { mode: MODES[unlisted.mode], stopped: unlisted.stopped, would: unlisted.would_stop };
  const head = { key: "(discovered)", kind: "upstream", name: "Discovered", detail: "not in the config", ...counts };
  const rest = discovered.length > 0 ? [[head, ...discovered.flatMap((it) => addressRows(head.key, it))]] : [];
  return [...upstreams.map(upstreamRows), ...rest];
}

/** @param {Address} it */
function effectOn(it) {
  if (!it.enforced) return "Nothing is stopped.";
  if (it.steered_to || it.backends?.steered_to) return `Connections go elsewhere: ${steering(it)}.`;
  if (it.refusing) return "Connections are refused.";
  return it.state === "half_open" ? "The next connection is a trial." : "Connections are let by.";
}

/** Those of these addresses, each with the pods that have found it down. @param {Address[]} addresses
 * @param {string} prefix @param {Caller[]} callers @returns {Outage[]} */
function addressOutages(addresses, prefix, callers) {
  const failing = addresses.filter((it) => hasTripped(it) || it.backends?.failed.length);
  return [...Map.groupBy(failing, (it) => it.address)].map(([target, [first, ...others]]) => {
    const backend = hasTripped(first) ? undefined : first.backends?.failed[0];
    const whose = who(first) && ` for ${who(first)}${others.length > 0 ? ` and ${count(others.length, "other")}` : ""}`;
    const name = join([backend && `${named(backend.address, backend.names)}, a backend of`, prefix, named(target, first.names)], " ") + whose;
    return { key: `${prefix} ${target}`, name, target, circuit: backend ?? first, effect: effectOn(first), hurt: callers.filter((it) => it.address === target) };
  });
}

/** An endpoint that is down speaks for its addresses. @param {Upstream} upstream @param {Endpoint} endpoint
 * @param {Caller[]} callers @returns {Outage[]} */
function endpointOutages({ name, listen, mode, endpoints }, endpoint, callers) {
  if (!hasTripped(endpoint)) return addressOutages(endpoint.addresses, `${name}:`, callers);
  const isStopped = mode === "enforcing" || (mode === "mixed" && endpoint.enabled);
  const others = endpoints.filter((it) => it.active && !hasTripped(it));
  const proxy = others.length > 0 ? `The proxy uses ${others.length === 1 ? others[0].url : count(others.length, "other endpoint")}.` : "The proxy answers 503.";
  const effects = [...endpoint.addresses.filter((it) => it.enforced).map(effectOn), listen && isStopped && proxy];
  const hurt = callers.filter((it) => (it.layer === "proxy" ? it.names[0] === name : endpoint.addresses.some(({ address }) => address === it.address)));
  const target = `${name}:${endpoint.url}`;
  return [{ key: target, name: `${name}: ${endpoint.url}`, target, circuit: endpoint, effect: join([...new Set(effects)], " ") || "Nothing is stopped.", hurt }];
}

/** The oldest first, so that a new one moves no other. @param {Status} status */
export function outages({ upstreams, discovered, callers }) {
  const listed = upstreams.flatMap((upstream) => upstream.endpoints.flatMap((it) => endpointOutages(upstream, it, callers)));
  const all = new Map([...listed, ...addressOutages(discovered, "", callers)].map((it) => [it.key, it]));
  return [...all.values()].toSorted((a, b) => a.circuit.since.localeCompare(b.circuit.since));
}
