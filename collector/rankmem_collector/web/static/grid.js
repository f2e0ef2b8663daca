// A large job at a glance: a cell for each rank, which fills as its headroom goes.
"use strict";

function rankGrid(job, chosen, notes) {
  const cell = (rank) => {
    const note = notes.get(rank.rank);
    const isKnown = rank.headroom_bytes != null && rank.need_bytes != null;
    const share = isKnown ? rank.need_bytes / (rank.need_bytes + rank.headroom_bytes || 1) : 0;
    const said = [
      `rank ${rank.rank} on ${rank.node}`,
      isKnown && `${size(rank.headroom_bytes)} of headroom`,
      note?.text,
    ];
    return h(
      note ? `a.cell.noted.${note.level}` : "a.cell",
      {
        href: link({ job: job.record_id, rank: rank.rank }),
        title: said.filter(Boolean).join(", "),
        style: `--full:${Math.round(100 * share)}%`,
        tabindex: rank === chosen ? 0 : -1,
        "aria-current": rank === chosen,
      },
      note && h("span", { "aria-hidden": "true" }, SIGNS[note.level]),
    );
  };
  const row = ([stage, ranks]) => [h("span.quiet", stage != null && `stage ${stage}`), h("div.cells", ranks.map(cell))];
  return h("div.grid", { role: "group", "aria-label": "All ranks; arrow keys move" }, byStage(job.ranks).map(row));
}

/** The grid is one stop for Tab, and arrows move within it. */
function moveInGrid(event) {
  const from = event.target.closest?.(".cell");
  if (!from || event.altKey || event.metaKey || !/^(Arrow|Home|End)/.test(event.key)) return;
  const cells = [...document.querySelectorAll(".cell")];
  const index = cells.indexOf(from);
  const isInColumn = (cell) => cell.offsetLeft === from.offsetLeft;
  const moves = {
    ArrowLeft: () => cells[index - 1],
    ArrowRight: () => cells[index + 1],
    ArrowUp: () => cells.slice(0, index).findLast(isInColumn),
    ArrowDown: () => cells.slice(index + 1).find(isInColumn),
    Home: () => cells[0],
    End: () => cells.at(-1),
  };
  const to = moves[event.key]();
  event.preventDefault();
  to?.focus();
  if (to) location.replace(to.getAttribute("href"));
}
