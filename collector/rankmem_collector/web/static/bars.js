// A stacked bar for each rank, all on one scale.
"use strict";

const UP_TO_LIMIT = new Set(Object.keys(PARTS).slice(0, Object.keys(PARTS).indexOf("free_bytes") + 1));

function sum(parts) {
  return Object.values(parts).reduce((total, part) => total + (part ?? 0), 0);
}

/** [key, bytes] of the parts that are not empty, in the order in which they are drawn. */
function inOrder(parts) {
  return Object.keys(PARTS)
    .filter((key) => parts[key])
    .map((key) => [key, parts[key]]);
}

function swatch(key) {
  return h(`span.swatch.${key}`, { "aria-hidden": "true" });
}

/** With `hasLimit`, a mark stands where the rank's headroom ends. */
function bar(parts, { wholeBytes = sum(parts), hasLimit = false, isLabelled = true } = {}) {
  const shown = inOrder(parts);
  const percent = (bytes) => `${((100 * bytes) / wholeBytes).toFixed(2)}%`;
  const limitBytes = sum(shown.filter(([key]) => UP_TO_LIMIT.has(key)).map(([, bytes]) => bytes));
  const segment = ([key, bytes]) =>
    h(
      `span.part.${key}`,
      { style: `width:${percent(bytes)}`, title: `${PARTS[key]}: ${size(bytes)}` },
      isLabelled && h("span", PARTS[key]),
    );
  return h(
    "span.bar",
    { role: "img", "aria-label": shown.map(([key, bytes]) => `${PARTS[key]} ${size(bytes)}`).join(", ") },
    shown.map(segment),
    hasLimit && h("span.limit", { style: `left:${percent(limitBytes)}` }),
  );
}

function legend(ranks, hasLimit = ranks.some((rank) => rank.headroom_bytes != null)) {
  const keys = Object.keys(PARTS).filter((key) => ranks.some((rank) => rank.stack[key]));
  return h(
    "ul.legend",
    keys.map((key) => h("li", swatch(key), PARTS[key])),
    hasLimit && h("li", h("span.limit-key"), "the rank's limit"),
  );
}

/** [stage, its ranks], in order. */
function byStage(ranks) {
  const stages = new Map();
  for (const rank of ranks) {
    const stage = rank.pp_stage ?? null;
    if (!stages.has(stage)) stages.set(stage, []);
    stages.get(stage).push(rank);
  }
  return [...stages].sort(([one], [other]) => (one ?? Infinity) - (other ?? Infinity));
}

function rankBars(job, ranks, chosen, notes) {
  const wholeBytes = Math.max(...ranks.map((rank) => sum(rank.stack)));
  const figures = (rank) => (wholeBytes ? [rank.need_bytes, rank.headroom_bytes] : [null, rank.host_bytes]);
  const row = (rank, index) => {
    const note = notes.get(rank.rank);
    return h(
      "a.rank-row",
      { href: link({ job: job.record_id, rank: rank.rank }), "data-key": rank.rank, "aria-current": rank === chosen },
      h("span.quiet", index === 0 && rank.pp_stage != null && `stage ${rank.pp_stage}`),
      h("span.who", `rank ${rank.rank}`),
      rank.need_bytes == null
        ? h("span.quiet", "no GPU memory")
        : bar(rank.stack, { wholeBytes, hasLimit: rank.headroom_bytes != null }),
      figures(rank).map((bytes) => h("span.figure", size(bytes))),
      h("span.note", note && badge(note.level, note.text)),
    );
  };
  const titles = ["peak", wholeBytes ? "headroom" : "host RAM"].map((title) => h("span.figure", title));
  return h(
    "div.rank-rows",
    h("div.rank-row.titles", h("span"), h("span"), h("span.figure", wholeBytes > 0 && size(wholeBytes)), titles),
    byStage(ranks).map(([stage, ofStage]) => h("div.stage", { "data-key": stage ?? "none" }, ofStage.map(row))),
  );
}
