// States and calls over time. Both are drawn on the same axis, so one can be set above the other.

import { h } from "./vendor/preact.mjs";
import { STATES, clock, duration, join } from "./words.js";

/** @import {Entry, State, Traffic} from "./api.js" */
/** @typedef {{start: number, end: number}} Axis */

/** What the agent keeps, and how often it takes a sample. */
const MAX_SPAN_MS = 15 * 60_000;
const SAMPLE_MS = 5000;
/** A chart of a young agent is no shorter, so that its few bars stay narrow. */
const MIN_SPAN_MS = 2 * 60_000;
const HEIGHTS = { closed: 25, half_open: 60, open: 100 };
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

/** @param {Entry[]} changes One circuit's. @param {State} current @param {Axis} axis @param {string} started The agent's start. */
export function stateBand(changes, current, axis, started) {
  const ends = [...changes.map((it) => ({ state: it.from ?? current, to: Date.parse(it.at) })), { state: current, to: axis.end }];
  const first = Math.max(axis.start, Date.parse(started));
  const stretches = ends
    .map(({ state, to }, index) => ({ state, to, from: Math.max(first, ends[index - 1]?.to ?? first) }))
    .filter(({ from, to }) => from < to)
    .map(({ state, from, to }) => ({ from, to, low: 0, high: HEIGHTS[state], kind: state, title: `${STATES[state].slice(2)} for ${duration(to - from)}` }));
  const label = stretches.slice(-5).map((it) => it.title).join(", then ");
  return h("svg", { class: "band", role: "img", "aria-label": label || current }, stretches.map((it) => rectangle(axis, it)));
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
