// States and calls over time. Both are drawn on the same axis, so one can be set above the other.

import { hasTripped } from "./rows.js";
import { h } from "./vendor/preact.mjs";
import { clock, duration, join } from "./words.js";

/** @import {Circuit, Traffic} from "./api.js" */
/** @typedef {{start: number, end: number}} Axis */

/** What the agent keeps, and how often it takes a sample. */
const MAX_SPAN_MS = 15 * 60_000;
const SAMPLE_MS = 5000;
/** A chart of a young agent is no shorter, so that its few bars stay narrow. */
const MIN_SPAN_MS = 2 * 60_000;
const UP = { kind: "closed", high: 25 };
const DOWN = { kind: "open", high: 100 };
const KINDS = { succeeded: "succeeded", failed: "failed", stopped: "stopped", would_stop: "would have been stopped" };

/** @param {string} started @param {string} now @returns {Axis} */
export function axisOf(started, now) {
  const end = Date.parse(now);
  return { start: end - Math.min(MAX_SPAN_MS, Math.max(MIN_SPAN_MS, end - Date.parse(started))), end };
}

/** A bar from `from` to `to` in time, and from `low` to `high` in percent. @param {Axis} axis
 * @param {{from: number, to: number, low: number, high: number, kind: string, title: string}} bar */
function rectangle({ start, end }, { from, to, low, high, kind, title }) {
  const percent = (/** @type {number} */ ms) => `${(100 * ms) / (end - start)}%`;
  const place = { x: percent(from - start), width: percent(to - from), y: `${100 - high}%`, height: `${high - low}%` };
  return h("rect", { class: kind, ...place }, h("title", null, title));
}

/** When it was down and when not. @param {Circuit & {refusing?: boolean}} circuit @param {Axis} axis @param {string} started The agent's start. */
export function stateBand(circuit, axis, started) {
  const outages = (circuit.earlier ?? []).map((span) => span.map(Date.parse));
  if (hasTripped(circuit)) outages.push([Date.parse(circuit.since), axis.end]);
  const first = Math.max(axis.start, Date.parse(circuit.known_since ?? started));
  // These are where it changes between closed and open, beginning with closed.
  const edges = [first, ...outages.flat(), axis.end].map((time) => Math.max(first, time));
  const stretches = edges.slice(1)
    .map((to, index) => ({ from: edges[index], to, low: 0, ...(index % 2 ? DOWN : UP) }))
    .filter(({ from, to }) => from < to)
    .map((it) => ({ ...it, title: `${it.kind} for ${duration(it.to - it.from)}` }));
  const label = stretches.slice(-5).map((it) => it.title).join(", then ");
  return h("svg", { class: "band", role: "img", "aria-label": label || circuit.state }, stretches.map((it) => rectangle(axis, it)));
}

/** @param {Traffic[]} points @param {(keyof typeof KINDS)[]} kinds Stacked in this order. @param {Axis} axis */
export function callsChart(points, kinds, axis) {
  const shown = points.filter((it) => Date.parse(it.at) > axis.start);
  const peak = Math.max(0, ...shown.map((it) => kinds.reduce((sum, kind) => sum + (it[kind] ?? 0), 0)));
  const bars = shown.flatMap((point) => {
    const to = Date.parse(point.at);
    let high = 0;
    return kinds.filter((kind) => point[kind]).map((kind) => {
      const low = high;
      high += (100 * (point[kind] ?? 0)) / peak;
      return rectangle(axis, { from: to - 0.85 * SAMPLE_MS, to, low, high, kind, title: `${clock(point.at)}: ${point[kind]} ${KINDS[kind]}` });
    });
  });
  const totals = kinds.map((kind) => `${shown.reduce((sum, it) => sum + (it[kind] ?? 0), 0).toLocaleString()} ${KINDS[kind]}`);
  const key = kinds.map((kind, index) => h("span", { class: "key" }, h("i", { class: kind }), totals[index]));
  const scale = `at most ${peak.toLocaleString()} in ${duration(SAMPLE_MS)}`;
  return [
    h("svg", { class: "calls", role: "img", "aria-label": join([...totals, scale]) }, bars),
    h("p", { class: "axis" }, h("span", null, `${duration(axis.end - axis.start)} ago`), h("span", null, "now")),
    h("p", { class: "legend" }, key, h("span", null, scale)),
  ];
}
