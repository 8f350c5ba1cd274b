// Keeps what the user is aiming at from moving when the page is drawn anew.
//
// The lists keep their order, but they grow and shrink, and so does all that is above them. So the
// page is scrolled by as much as the row under the pointer, or else the focus, would have moved.

/** A pointer that has rested for longer aims at nothing, unless it is on a control. */
const REST_MS = 5000;

let pointer = { x: -1, y: -1, at: 0 };
/** Space above the page, for when it cannot be scrolled up any further. */
let slack = 0;

addEventListener("pointermove", ({ clientX: x, clientY: y }) => (pointer = { x, y, at: performance.now() }));
document.documentElement.addEventListener("pointerleave", () => (pointer.x = -1));

function underPointer() {
  const element = document.elementFromPoint(pointer.x, pointer.y);
  const row = performance.now() - pointer.at < REST_MS ? element?.closest("[data-key]") : null;
  return element?.closest("main a, main button, main input") ?? row?.querySelector("button") ?? row;
}

function focused() {
  const element = document.querySelector("main :focus");
  const box = element?.getBoundingClientRect();
  return box && box.bottom > 0 && box.top < innerHeight ? element : null;
}

/** @type {Map<string, {key: string}[]>} */
const drawn = new Map();

/**
 * A row that would vanish while it is aimed at stays, as `replace` makes it.
 * @template {{key: string}} Row @param {string} list @param {Row[]} rows @param {(row: Row) => Row} replace
 */
export function keepAimed(list, rows, replace) {
  const keys = [underPointer(), focused()].map((it) => it?.closest(`#${list} [data-key]`)?.getAttribute("data-key"));
  const kept = [...rows];
  for (const [place, row] of /** @type {Row[]} */ (drawn.get(list) ?? []).entries()) {
    if (keys.includes(row.key) && !rows.some((it) => it.key === row.key)) kept.splice(place, 0, replace(row));
  }
  drawn.set(list, kept);
  return kept;
}

/** @param {() => void} redraw */
export function holdStill(redraw) {
  const anchor = underPointer() ?? focused();
  const before = anchor?.getBoundingClientRect().top ?? 0;
  const style = document.body.style;
  style.minHeight = anchor ? `${scrollY + innerHeight}px` : "";
  redraw();
  // The scroll position that would keep it in place if there were no slack.
  const wanted = anchor?.isConnected ? scrollY - slack + anchor.getBoundingClientRect().top - before : null;
  slack = Math.max(0, -(wanted ?? 0));
  style.setProperty("--slack", `${slack}px`);
  if (wanted === null || Math.abs(wanted + slack - scrollY) < 0.5) return;
  style.minHeight = `${wanted + slack + innerHeight}px`;
  scrollTo(scrollX, wanted + slack);
}
