// The list of jobs: live ones by risk, then past ones.
"use strict";

const LIST_STEP = 100;

function listPage({ jobs, total }, place) {
  if (!total && !place.search) return [noJobs()];
  const live = jobs.filter((job) => job.outcome === "running");
  const finished = jobs.filter((job) => job.outcome !== "running");
  const more = link({ search: place.search, limit: jobs.length + LIST_STEP });
  const search = {
    type: "search",
    value: place.search,
    placeholder: "Find a job, user or program",
    "aria-label": "Find",
  };
  return [
    h(
      "div.list-top",
      { "data-key": "top" },
      h("h1", overview(live, jobs.length < total && !finished.length, place)),
      !SAVED && h("input", search),
    ),
    live.length > 0 &&
      section(
        "live",
        "Live",
        "Most at risk first. The bar is the fullest rank's GPU.",
        jobTable(live),
        legend(live, false),
      ),
    finished.length > 0 && section("finished", "Past", !SAVED && "Newest first.", jobTable(finished)),
    jobs.length < total &&
      h("p", { "data-key": "more" }, `${jobs.length} of ${count(total, "job")}. `, h("a", { href: more }, "Show more")),
    !total && h("p.quiet", { "data-key": "none" }, "No job matches."),
  ];
}

function overview(live, isCut, place) {
  if (SAVED || place.search) return SAVED ? `${count(SAVED.rows.length, "job")} in this file` : "Matching jobs";
  if (!live.length) return "No job is running.";
  const urgent = live.filter((job) => ["critical", "warning"].includes(job.verdict.level)).length;
  const running = `${isCut ? "Over " : ""}${count(live.length, "job")} running`;
  const atLeast = isCut && urgent === live.length ? "at least " : "";
  return `${running}; ${atLeast}${urgent || "none"} ${urgent > 1 ? "need" : "needs"} attention.`;
}

function jobTable(jobs) {
  const hasBars = jobs.some((job) => sum(job.stack));
  const row = (job) =>
    h(
      "tr",
      { "data-key": job.record_id },
      h("td", badge(job.verdict.level, job.verdict.label)),
      h(
        "td.wide",
        h("a.job", { href: link({ job: job.record_id }) }, job.job_id),
        h(
          "span.quiet.by",
          [job.user, job.program].filter(Boolean).map((fact) => h("span", fact)),
        ),
        job.verdict.sentence && h("div", job.verdict.sentence),
      ),
      h("td.small-bar", sum(job.stack) > 0 && bar(job.stack, { isLabelled: false })),
      h("td.figure", size(job.headroom_bytes)),
      h("td.figure.minor", job.rank_count?.toLocaleString("en")),
      h("td.figure.minor.quiet", when(job.started_at)),
      h("td.figure.minor.quiet", lengthOf(job)),
    );
  const titles = [
    [h("th", "state"), h("th", "job"), h("th.small-bar", hasBars && "fullest GPU"), h("th.figure", "headroom")],
    ["ranks", "started", "ran for"].map((title) => h("th.figure.minor", title)),
  ];
  return h("table.jobs", h("thead", h("tr", titles)), h("tbody", jobs.map(row)));
}

function noJobs() {
  const advice = [
    h("p", "A job appears here as soon as one of its ranks reports. Start one under rankmem:"),
    h("pre", "rankmem run -- torchrun --nproc-per-node 8 train.py"),
    h(
      "p.quiet",
      "On a node with no agent, add ",
      h("code", "--collector HOST:PORT"),
      " with this collector's gRPC address.",
    ),
    h("p.quiet", "To look round with no GPU, ", h("code", "rankmem demo --serve"), " plays recorded jobs."),
  ];
  return notice(
    SAVED ? "No job was seen." : "No jobs yet.",
    SAVED ? h("p", "No process with the probe became a rank.") : advice,
  );
}

function notice(title, ...content) {
  return h("section.notice", { "data-key": "notice" }, h("h1", title), content);
}
