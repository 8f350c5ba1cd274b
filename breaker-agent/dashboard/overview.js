// The first page: what is down, who waits and who is affected, whether enforcing is safe, and then the circuits.

import { keepAimed } from "./aim.js";
import { axisOf, callsChart, stateBand } from "./charts.js";
import { callersSection, controlButton, detail, downSection, eventsSection, holdsSection, link, scrolled, section, state, table } from "./parts.js";
import { circuitRows, hasTripped } from "./rows.js";
import { h } from "./vendor/preact.mjs";
import { MODES, count, describeWait, duration, join, named, nextTrial } from "./words.js";

/** @import {Entry, Sample, Status} from "./api.js" */
/** @import {Ask} from "./parts.js" */
/** @import {Row} from "./rows.js" */
/** @typedef {{status: Status, events: Entry[], history: Sample[], filter: string, onFilter: (text: string) => void, ask: Ask}} Props */

/** @param {Props} props */
export function Overview(props) {
  const { status, events, history, ask } = props;
  const steps = history.slice(1).map(({ at, stopped, would_stop }, index) => {
    return { at, stopped: stopped - history[index].stopped, would_stop: would_stop - history[index].would_stop };
  });
  return [
    downSection(status.down, status.left_out.down, status.now, ask),
    holdsSection(status.holds, ask),
    waitsSection(status),
    callersSection(status.callers, status.now),
    safetySection(status),
    circuitsSection(props),
    section("stops", "Refusals and rejections", null, callsChart(steps, ["stopped", "would_stop"], axisOf(status.started, status.now))),
    eventsSection(events),
  ];
}

/** @param {Status} status */
function waitsSection({ waits: { waits, total } }) {
  const rows = waits.map((it, index) => ({
    key: String(index),
    kind: it.may_be_idle ? "idle" : "",
    cells: [
      [join([it.program, it.pid && `pid ${it.pid}`], " ") || "a process", detail(it.pod ? `pod ${it.pod}` : "")],
      named(it.address, it.names),
      duration(it.waited_ms),
      describeWait(it),
    ],
  }));
  const summary = total > rows.length && `The first ${rows.length} of ${total.toLocaleString()}`;
  return rows.length > 0 && section("waits", "Long waits", summary, scrolled("waits", table(["Program", "Waits for", "How long", "TCP shows"], rows)));
}

/** @param {Status} status */
function safetySection({ report, left_out }) {
  const rows = report.upstreams.map((it) => ({
    key: `${it.kind} ${it.name}`,
    cells: [
      [it.name, detail(join([it.kind === "service" && "a Service", MODES[it.mode]]))],
      h("span", { class: `state ${it.verdict}` }, it.verdict),
      it.would_stop.toLocaleString(),
      it.succeeded.toLocaleString(),
      duration(it.saved_ms),
      it.summary,
    ],
  }));
  return rows.length > 0 && section("safety", "Safe to enforce?", report.summary,
    scrolled("safety", table(["Called", "Verdict", "Would stop", "Then succeeded", "Waiting saved", "Why"], rows)),
    left_out.report > 0 && h("p", { class: "note" }, `These are the worst. "breaker-agent report" has ${count(left_out.report, "more row")}.`));
}

/** The agent has applied the filter. @param {Props} props */
function circuitsSection({ status, filter, onFilter, ask }) {
  const all = circuitRows(status);
  const rows = keepAimed("circuits", all, (it) => ({ ...it, circuit: undefined, detail: "gone" }));
  const axis = axisOf(status.started, status.now);
  const line = (/** @type {Row} */ { key, kind, name, target, circuit, stopped, would, ...it }) => ({
    key,
    kind,
    cells: [
      [target ? link(target, name) : name, detail(it.detail)],
      circuit ? state(circuit) : it.mode,
      circuit && (hasTripped(circuit) || circuit.forced || kind === "backend") && [circuit.reason, detail(nextTrial(circuit) && `next trial ${nextTrial(circuit)}`)],
      stopped !== undefined && [stopped.toLocaleString(), detail(would ? `${would.toLocaleString()} would have been` : "")],
      circuit && !it.who && stateBand(circuit, axis, status.started),
      ...(ask ? [target && !it.who && controlButton(ask, target, kind === "endpoint" ? target : name)] : []),
    ],
  });
  const onInput = (/** @type {{currentTarget: HTMLInputElement}} */ event) => onFilter(event.currentTarget.value);
  const search = h("input", { type: "search", placeholder: 'A name, or "down"', "aria-label": "Filter the circuits", maxLength: 200, value: filter, onInput });
  const note = join([
    all.length === 0 && (filter.trim() ? "Nothing matches the filter." : "No upstream is listed, and no address has been discovered."),
    status.left_out.circuits > 0 && `There are ${status.left_out.circuits.toLocaleString()} more. The filter finds them, by name or by state.`,
    ...(status.services?.left_alone ?? []).map((it) => `The backends of ${it.name} are left alone, since ${it.why}.`),
  ], " ");
  const titles = ["Target", "State", "Why", "Stopped", "Timeline", ...(ask ? ["Control"] : [])];
  return section("circuits", "Circuits", search, table(titles, rows.map(line)), note && h("p", { class: "note" }, note));
}
