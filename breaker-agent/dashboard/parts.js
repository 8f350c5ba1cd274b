// The pieces that both pages are made of. Preact sets every string as text, never as markup.

import { keepAimed } from "./aim.js";
import { h } from "./vendor/preact.mjs";
import { STATES, ago, clock, describeHold, job, join, named, nextTrial, program, sentence, who } from "./words.js";

/** @import {ComponentChildren} from "./vendor/preact.mjs" */
/** @import {Caller, Circuit, Entry, Hold, Outage} from "./api.js" */
/**
 * What a dialog is to be opened for. Without a target, that is the agent as a whole.
 * @typedef {{target?: string, name?: string, action?: "pause" | "resume" | "open" | "closed" | "reset"}} Request
 * It is missing while the controls are locked.
 * @typedef {((request: Request) => void) | undefined} Ask
 */

const LAYERS = { connect: "connect hook", xdp: "XDP", proxy: "proxy" };
const EVENTS_SHOWN = 100;

/** @param {string} id @param {string} title @param {ComponentChildren} summary @param {ComponentChildren[]} content */
export function section(id, title, summary, ...content) {
  const heading = h("div", { class: "heading" }, h("h2", { id: `${id}-title` }, title), h("div", { class: "summary" }, summary));
  return h("section", { id, key: id, "aria-labelledby": `${id}-title` }, heading, ...content);
}

/**
 * On a narrow screen each row becomes a card, whose cells are labelled with their column's title.
 * @param {string[]} titles @param {{key: string, kind?: string, cells: ComponentChildren[]}[]} rows
 */
export function table(titles, rows) {
  if (rows.length === 0) return null;
  const head = h("tr", null, titles.map((title) => h("th", { scope: "col" }, title)));
  const body = rows.map(({ key, kind, cells }) =>
    h("tr", { key, class: kind, "data-key": key }, cells.map((cell, column) => h("td", { "data-title": titles[column] }, cell || null))),
  );
  return h("table", null, h("thead", null, head), h("tbody", null, body));
}

/** @param {string} text */
export function detail(text) {
  return text && h("span", { class: "detail" }, text);
}

/** To the target's own page. @param {string} target @param {string} name */
export function link(target, name) {
  return h("a", { href: `#/circuit/${encodeURIComponent(target)}` }, name);
}

/** @param {Circuit & {refusing?: boolean, isFailed?: boolean}} circuit */
export function state({ state, forced, refusing, isFailed }) {
  // A backend is avoided from its first failed dial, before its circuit opens.
  if (isFailed && state === "closed") return h("span", { class: "state open" }, "✕ failed");
  // An address can be refused on behalf of its endpoint, while its own circuit is closed.
  const isHeld = refusing && state !== "open";
  return h("span", { class: `state ${isHeld ? "open" : state}` }, join([isHeld ? "✕ refused" : STATES[state], forced && "forced"]));
}

/** @param {Ask} ask @param {string} target @param {string} name */
export function controlButton(ask, target, name) {
  return ask && h("button", { type: "button", "aria-label": `Control ${name}`, onClick: () => ask({ target, name }) }, "Control…");
}

/** @param {Outage[]} outages @param {number} more How many others there are. @param {string} now @param {Ask} ask */
export function downSection(outages, more, now, ask) {
  const current = outages.map((it) => ({ ...it, key: it.target, isOver: false }));
  const items = keepAimed("down", current, (it) => ({ ...it, isOver: true })).map((it) => outageItem(it, now, ask));
  const cut = more > 0 ? `; these are the first ${outages.length}, and the filter "down" below finds the others` : "";
  const summary = outages.length === 0 ? "Nothing is down." : `${outages.length + more} down${cut}`;
  return section("down", "Down now", summary, items.length > 0 && h("ul", null, items));
}

/** @param {Outage & {key: string, isOver: boolean}} outage @param {string} now @param {Ask} ask */
function outageItem(outage, now, ask) {
  const { key, name, target, since, callers, callers_total, isOver } = outage;
  const facts = {
    Why: sentence(outage.reason),
    Since: `${clock(since)}, ${ago(since, now)}`,
    "Next trial": nextTrial(outage),
    Effect: outage.effect,
    Affected: join([...callers, callers_total > callers.length && `and ${callers_total - callers.length} more`]),
  };
  const list = Object.entries(facts).filter(([, text]) => text).map(([term, text]) => h("div", { key: term }, h("dt", null, term), h("dd", null, text)));
  const title = h("h3", null, link(target, name), " ", isOver ? h("span", { class: "state closed" }, "● over") : state({ ...outage, isFailed: true }));
  return h("li", { key, "data-key": key, class: isOver ? "over" : "" }, h("div", null, title, !isOver && h("dl", null, list)), controlButton(ask, target, name));
}

/** @param {Hold[]} holds @param {Ask} ask */
export function holdsSection(holds, ask) {
  const current = holds.map((hold) => ({ key: `${hold.fleet} ${hold.target} ${hold.since}`, hold, hasEnded: false }));
  const items = keepAimed("holds", current, (it) => ({ ...it, hasEnded: true })).map(({ key, hold, hasEnded }) => {
    const { target } = hold;
    const onClick = () => ask?.(target ? { target, name: target, action: "reset" } : { action: "resume" });
    const lift = hold.fleet
      ? detail("kubectl breaker lifts it.")
      : ask && h("button", { type: "button", "aria-label": `Lift ${target ? `the hold on ${target}` : "the pause"}`, onClick }, "Lift…");
    return h("li", { key, "data-key": key }, h("span", null, hasEnded ? `The hold on ${target ?? "everything"} has ended.` : describeHold(hold)), lift);
  });
  return items.length > 0 && section("holds", "Holds", null, h("ul", null, items));
}

/** @param {Caller[]} callers @param {string} now */
export function callersSection(callers, now) {
  // The process id comes last, so that a row keeps its place while its latest process changes.
  const keyed = callers.map((it) => ({ ...it, key: join([it.address, it.layer, it.source, it.pod, it.cgroup, it.user, it.command, it.pid]) }));
  const sorted = keyed.toSorted((a, b) => a.key.localeCompare(b.key, "en", { numeric: true }));
  const rows = sorted.map((it) => ({
    key: it.key,
    cells: [
      [program(it), detail(job(it))],
      named(it.address ?? "", it.names),
      LAYERS[it.layer],
      join(Object.entries({ refused: it.refused, steered: it.steered, cut: it.freed }).map(([what, calls]) => calls > 0 && `${calls.toLocaleString()} ${what}`)),
      ago(it.last, now),
    ],
  }));
  const summary = rows.length === 0 ? "Nobody has been refused, steered or cut." : `The latest ${rows.length}`;
  return section("callers", "Affected callers", summary, rows.length > 0 && scrolled("callers", table(["Caller", "Called", "Layer", "What", "Last"], rows)));
}

/** @param {Entry[]} events */
export function eventsSection(events) {
  const rows = events.slice(-EVENTS_SHOWN).toReversed().map((it) => ({
    key: String(it.id),
    cells: [
      clock(it.at),
      it.target && [named(it.target, it.names), detail(who(it))],
      it.to ? h("span", { class: `state ${it.to}` }, STATES[it.to]) : it.kind,
      it.reason,
    ],
  }));
  return section("events", "Events", rows.length === 0 && "None yet.", rows.length > 0 && scrolled("events", table(["Time", "Target", "Now", "Why"], rows)));
}

/** @param {string} id Its section's. @param {ComponentChildren} content */
export function scrolled(id, content) {
  return h("div", { class: "scrolled", tabIndex: 0, role: "group", "aria-labelledby": `${id}-title` }, content);
}
