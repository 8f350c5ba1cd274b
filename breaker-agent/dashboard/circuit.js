// The page of one target: its states against its traffic, its addresses and pods, and its policy.

import { keepAimed } from "./aim.js";
import { axisOf, callsChart, stateBand } from "./charts.js";
import { callersSection, controlButton, detail, downSection, eventsSection, holdsSection, link, section, state, table } from "./parts.js";
import { h } from "./vendor/preact.mjs";
import { MODES, ago, clock, count, join, named, nextTrial, steering, who } from "./words.js";

/** @import {Explained, Explanation, Policy, Status} from "./api.js" */
/** @import {Ask} from "./parts.js" */

const MAX_BANDS = 8;
const MAX_ROWS = 300;
const OUTCOMES_SHOWN = 30;

/** `explanation` is a sentence if the agent knows no such target.
 * @param {{status: Status, target: string, explanation: Explanation | string, ask: Ask}} props */
export function CircuitPage({ status, target, explanation, ask }) {
  const back = h("p", { key: "back", class: "back" }, h("a", { href: "#/" }, "← All circuits"));
  if (typeof explanation === "string") return [back, section("target", target, null, h("p", null, explanation))];
  const { mode, now, since, circuits, notes, events } = explanation;
  const counts = [
    `${count(explanation.refused, "connection")} refused`,
    `${explanation.steered.toLocaleString()} steered`,
    `${explanation.freed.toLocaleString()} cut`,
    `${count(explanation.rejected, "request")} rejected`,
    explanation.would_stop > 0 && `${explanation.would_stop.toLocaleString()} would have been stopped`,
  ];
  const axis = axisOf(status.started, now);
  const bands = circuits.filter((it) => !who(it)).slice(0, MAX_BANDS).map((it) => [h("p", { class: "note" }, title(it)), stateBand(it, axis, status.started)]);
  const name = named(explanation.target, circuits.find((it) => it.target === explanation.target)?.names);
  return [
    back,
    section("target", name, [h("span", null, MODES[mode]), controlButton(ask, explanation.target, name)],
      h("p", null, `${join(counts)}. These counts go back to ${clock(since)}.`),
      notes.map((note) => h("p", null, note))),
    explanation.down.length > 0 && downSection(explanation.down, 0, now, ask),
    holdsSection(explanation.holds, ask),
    section("timeline", "States and traffic", null, bands, callsChart(explanation.traffic, ["succeeded", "failed", "stopped"], axis)),
    membersSection(circuits, now),
    callersSection(explanation.callers, now),
    outcomesSection(circuits),
    section("policy", "Policy", "Durations are in seconds.", explanation.policies.map(policyTable)),
    eventsSection(events),
  ];
}

/** @param {Explained} circuit */
function title(circuit) {
  return join([named(circuit.target, circuit.names), who(circuit)], " for ");
}

/** @param {Explained[]} circuits @param {string} now */
function membersSection(circuits, now) {
  const all = circuits.flatMap((it) => {
    const backends = (it.backends?.failed ?? []).map((backend) => ({ ...backend, isFailed: true, key: `${title(it)} ${backend.address}`, target: backend.address, note: `a backend, as ${who(it)} finds it` }));
    return [{ ...it, key: title(it), note: join([who(it), steering(it)]) }, ...backends];
  });
  const rows = keepAimed("members", all.slice(0, MAX_ROWS), (it) => ({ ...it, note: "gone" })).map((it) => ({
    key: it.key,
    cells: [[link(it.target, named(it.target, it.names)), detail(it.note)], state(it), it.reason, it.reason && ago(it.since, now), nextTrial(it)],
  }));
  const summary = all.length === 0 ? "Nothing has failed here, so it has no circuit yet." : all.length > MAX_ROWS && `The first ${MAX_ROWS} of ${all.length}`;
  return section("members", "Endpoints, addresses and pods", summary, table(["Circuit", "State", "Why", "Since", "Next trial"], rows));
}

/** @param {Explained[]} circuits */
function outcomesSection(circuits) {
  const all = circuits.flatMap((circuit) => circuit.outcomes.map((it, index) => ({ ...it, key: `${title(circuit)} ${index}`, of: title(circuit) })));
  const latest = all.toSorted((a, b) => b.at.localeCompare(a.at)).slice(0, OUTCOMES_SHOWN);
  const rows = latest.map(({ key, at, of, what }) => ({ key, cells: [clock(at), of, what] }));
  return section("outcomes", "Last outcomes", rows.length === 0 && "None yet.", table(["Time", "Circuit", "Outcome"], rows));
}

/** @param {Policy} policy */
function policyTable({ targets, settings }) {
  const rows = settings.map(({ key, value, origin }) => ({ key, kind: origin === "default" ? "" : "chosen", cells: [key, String(value ?? "off").replaceAll(",", ", "), origin] }));
  const others = targets.length > 1 && count(targets.length - 1, "other");
  return [h("h3", null, join([targets[0], others], " and ")), table(["Key", "Value", "From"], rows)];
}
