// The first page: what is down and who is hurt, whether enforcing is safe, and then every circuit.

import { keepAimed } from "./aim.js";
import { axisOf, callsChart, stateBand } from "./charts.js";
import { callersSection, controlButton, detail, eventsSection, holdsSection, link, section, state, table } from "./parts.js";
import { groups, hasTripped, outages } from "./rows.js";
import { h } from "./vendor/preact.mjs";
import { MODES, ago, clock, count, job, join, nextTrial, program, sentence, who } from "./words.js";

/** @import {Entry, Sample, Status} from "./api.js" */
/** @import {Ask} from "./parts.js" */
/** @import {Outage, Row} from "./rows.js" */
/** @typedef {{status: Status, events: Entry[], history: Sample[], filter: string, onFilter: (text: string) => void, ask: Ask}} Props */

const MAX_OUTAGES = 20;
const MAX_ROWS = 300;
const HURT_NAMED = 3;
const VERDICTS = {
  unsafe: "It is not safe to enforce: calls that succeeded would have been stopped.",
  doubtful: "Enforcing is probably safe, but look at the doubtful upstreams first.",
  safe: "It is safe to enforce: nothing that succeeded would have been stopped.",
};

/** @param {Props} props */
export function Overview(props) {
  const { status, events, history, ask } = props;
  const steps = history.slice(1).map(({ at, stopped, would_stop }, index) => {
    return { at, stopped: stopped - history[index].stopped, would_stop: would_stop - history[index].would_stop };
  });
  return [
    downSection(status, ask),
    holdsSection(status.holds, ask),
    callersSection(status.callers, status.now),
    safetySection(status),
    circuitsSection(props),
    section("stops", "Refusals and rejections", null, callsChart(steps, ["stopped", "would_stop"], axisOf(status.started, status.now))),
    eventsSection(events),
  ];
}

/** @param {Status} status @param {Ask} ask */
function downSection(status, ask) {
  const all = outages(status);
  const items = keepAimed("down", all.slice(0, MAX_OUTAGES), (it) => all.find(({ key }) => key === it.key) ?? { ...it, isOver: true });
  const cut = all.length > MAX_OUTAGES ? `; these are the first ${MAX_OUTAGES}, and the filter "tripped" below finds all` : "";
  const summary = all.length === 0 ? "Nothing is down." : `${all.length} down${cut}`;
  return section("down", "Down now", summary, items.length > 0 && h("ul", null, items.map((it) => outageItem(it, status.now, ask))));
}

/** @param {Outage} outage @param {string} now @param {Ask} ask */
function outageItem({ key, name, target, circuit, effect, hurt, isOver }, now, ask) {
  const since = Date.parse(circuit.since);
  const callers = [...new Set(hurt.filter((it) => Date.parse(it.last) >= since).map((it) => join([it.command || program(it), job(it) && `(${job(it)})`], " ")))];
  const more = callers.length > HURT_NAMED && `and ${callers.length - HURT_NAMED} more`;
  const facts = {
    Why: sentence(circuit.reason),
    Since: `${clock(circuit.since)}, ${ago(circuit.since, now)}`,
    "Next trial": nextTrial(circuit),
    Effect: effect,
    Hurt: join([...callers.slice(0, HURT_NAMED), more]),
  };
  const list = Object.entries(facts).filter(([, text]) => text).map(([term, text]) => h("div", { key: term }, h("dt", null, term), h("dd", null, text)));
  const title = h("h3", null, link(target, name), " ", isOver ? h("span", { class: "state closed" }, "● over") : state(circuit));
  return h("li", { key, "data-key": key, class: isOver ? "over" : "" }, h("div", null, title, !isOver && h("dl", null, list)), controlButton(ask, target, name));
}

/** @param {Status} status */
function safetySection({ upstreams, unlisted }) {
  const observed = [...upstreams.map((it) => it.safety), ...(unlisted ? [unlisted] : [])].filter((it) => it.verdict !== "enforcing");
  const worst = /** @type {const} */ (["unsafe", "doubtful", "safe"]).find((verdict) => observed.some((it) => it.verdict === verdict));
  const rows = observed.filter((it) => it.would_stop > 0).slice(0, MAX_ROWS).map((it) => ({
    key: it.name,
    cells: [[it.name, detail(MODES[it.mode])], it.would_stop.toLocaleString(), it.succeeded.toLocaleString(), h("span", { class: `state ${it.verdict}` }, it.verdict), it.summary],
  }));
  const quiet = observed.filter((it) => it.would_stop === 0).length;
  return worst && section("safety", "Safe to enforce?", VERDICTS[worst],
    table(["Upstream", "Would stop", "Then succeeded", "Verdict", "Why"], rows),
    quiet > 0 && h("p", { class: "note" }, `Nothing would have been stopped for ${count(quiet, rows.length > 0 ? "other upstream" : "upstream")}.`));
}

/** @param {Props} props */
function circuitsSection({ status, events, filter, onFilter, ask }) {
  const all = groups(status);
  const wanted = filter.trim().toLowerCase();
  const matches = (/** @type {Row} */ it) => join([it.target, it.name, it.who, it.circuit && hasTripped(it.circuit) && "tripped"], " ").toLowerCase().includes(wanted);
  const matching = all.flatMap(([head, ...rest]) => {
    const kept = matches(head) ? rest : rest.filter(matches);
    return kept.length > 0 ? [head, ...kept] : [];
  });
  const circuits = matching.flatMap((it) => it.circuit ?? []);
  const rows = keepAimed("circuits", matching.slice(0, MAX_ROWS), (it) => all.flat().find(({ key }) => key === it.key) ?? { ...it, circuit: undefined, detail: "gone" });
  const changes = Map.groupBy(events.filter((it) => it.to), (it) => `${it.target} ${who(it)}`);
  const axis = axisOf(status.started, status.now);
  const line = (/** @type {Row} */ { key, kind, name, target, circuit, stopped, would, ...it }) => ({
    key,
    kind,
    cells: [
      [target ? link(target, name) : name, detail(it.detail)],
      circuit ? state(circuit) : it.mode,
      circuit && (hasTripped(circuit) || circuit.forced || kind === "backend") && [circuit.reason, detail(nextTrial(circuit) && `next trial ${nextTrial(circuit)}`)],
      stopped !== undefined && [stopped.toLocaleString(), detail(would ? `${would.toLocaleString()} would have been` : "")],
      circuit && kind !== "backend" && stateBand(changes.get(`${target} ${it.who ?? ""}`) ?? [], circuit.state, axis, status.started),
      ...(ask ? [target && !it.who && controlButton(ask, target, kind === "endpoint" ? target : name)] : []),
    ],
  });
  const onInput = (/** @type {{currentTarget: HTMLInputElement}} */ event) => onFilter(event.currentTarget.value);
  const summary = [
    h("span", { id: "tripped" }, `${circuits.filter(hasTripped).length} of ${circuits.length}${wanted ? " that match" : ""} tripped`),
    h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter the circuits", value: filter, onInput }),
  ];
  const note = join([
    matching.length === 0 && (all.length === 0 ? "No upstream is listed, and no address has been discovered." : "Nothing matches the filter."),
    matching.length > MAX_ROWS && `These are the first ${MAX_ROWS} of ${matching.length} rows. The filter finds the others, by name or by "tripped".`,
    ...(status.services?.left_alone ?? []).map((it) => `The backends of ${it.name} are left alone, since ${it.why}.`),
  ], " ");
  const titles = ["Target", "State", "Why", "Stopped", "Timeline", ...(ask ? ["Control"] : [])];
  return section("circuits", "Circuits", summary, table(titles, rows.map(line)), note && h("p", { class: "note" }, note));
}
