// The episode browser. Only one page of episodes is ever drawn, so their number costs no time.

const PAGE = 20;
const counts = (episode) => !episode.failed && !episode.unanswered && !episode.too_long;
const judged = (episode) => counts(episode) && episode.success !== null;
const OUTCOMES = {
  all: () => true,
  success: (episode) => episode.success,
  failure: (episode) => judged(episode) && !episode.success,
  "invalid reply": (episode) => episode.turns.some((turn) => turn.valid === false),
  "flagged turn": (episode) => episode.turns.some((turn) => turn.flagged),
  truncated: (episode) => episode.truncated,
  "environment failed": (episode) => episode.failed,
  "request failed": (episode) => episode.unanswered,
  "too long to play": (episode) => episode.too_long,
};
const view = { matching: [], index: 0, turn: 0 };
const settingOf = (episode) => DATA.settings[episode.setting];

function verdict(episode, words) {
  if (!counts(episode)) return html("span", { class: "note" }, "left out");
  const reward = `${words ? "reward " : ""}${short(episode.reward)}`;
  if (!judged(episode)) return html("span", {}, reward);
  const [kind, sign, said] = episode.success ? ["won", "✓", "success, "] : ["lost", "✗", "no success, "];
  return html("span", { class: kind }, `${sign} ${words ? said : ""}${reward}`);
}

function filter() {
  const [source, tag, outcome] = ["source", "tag", "outcome"].map(byId);
  view.matching = DATA.episodes.filter((episode) =>
    [DATA.sources.length, episode.source].includes(source.selectedIndex)
    && (tag.selectedIndex === 0 || tag.value === settingOf(episode).tag)
    && OUTCOMES[outcome.value](episode));
  const count = view.matching.length, [counted, rated] = [counts, judged].map((x) => view.matching.filter(x));
  byId("count").textContent = [
    count ? `${count} episode${count > 1 ? "s" : ""}` : "No episode matches.",
    counted.length < count && `${count - counted.length} left out`,
    rated.length && `${percent(mean(rated.map((x) => +x.success)))} success`,
    counted.length && `mean reward ${short(mean(counted.map((x) => x.reward)))}`,
  ].filter(Boolean).join(" · ");
  select(0);
}

function select(index) {
  Object.assign(view, { index, turn: 0 });
  const page = Math.floor(index / PAGE), pages = Math.ceil(view.matching.length / PAGE);
  const buttons = view.matching.slice(page * PAGE, (page + 1) * PAGE).map((episode, offset) => {
    const at = page * PAGE + offset;
    const board = drawBoard(episode.turns[0]?.message ?? episode.last, settingOf(episode).symbols);
    return html("button", { title: episode.name, "aria-current": at === index, click: () => select(at) },
      board ?? html("bdi", {}, episode.name), verdict(episode));
  });
  byId("list").replaceChildren(...buttons);
  byId("page").textContent = `${Math.min(page + 1, pages)} / ${pages}`;
  for (const [id, to] of [["page-back", page - 1], ["page-on", page + 1]]) {
    Object.assign(byId(id), { disabled: to < 0 || to >= pages, onclick: () => select(to * PAGE) });
  }
  drawEpisode();
}

function stepTo(turn) {
  if (turn >= 0 && turn < view.matching[view.index]?.turns.length) {
    view.turn = turn;
    drawEpisode();
  }
}

// A reply that breaks the format is shown whole.
function splitReply(reply) {
  const parts = /^(?:<think>([^]*?)<\/think>\s*)?<answer>([^]*?)<\/answer>/.exec(reply);
  return parts ? { reasoning: parts[1] ?? "", answer: parts[2] } : { reasoning: reply, answer: "" };
}

function drawTurn(episode, turn) {
  const { symbols, system, tools } = settingOf(episode), { reasoning, answer } = splitReply(turn.reply);
  const pane = (id, title, ...content) => html("div", { id }, html("h4", {}, title), content);
  const state = (message) => drawBoard(message, symbols) ?? html("pre", {}, message);
  const folded = (id, title, text) =>
    html("details", { id, open: byId(id)?.open ? "" : false }, html("summary", {}, title), html("pre", {}, text));
  const actions = turn.actions ?? [answer].filter(Boolean);
  return [
    html("div", { class: "turn" },
      pane("before", "Before", state(turn.message)),
      pane("after", tools ? "Results" : "After", state(episode.turns[view.turn + 1]?.message ?? episode.last)),
      pane("reasoning", tools ? "Reply" : "Reasoning", reasoning ? html("pre", {}, reasoning) : html("span", { class: "note" }, "none")),
      pane("actions", tools ? "Calls" : "Actions", actions.map((action) => html("bdi", { class: "action" }, action)),
        html("div", { class: "note" }, "reward" in turn && `Reward ${short(turn.reward)}`,
          turn.valid === false && html("span", { class: "lost" }, " · invalid reply"),
          turn.flagged && html("span", { class: "lost" }, " · flagged by its own judgment")))),
    folded("reply", "The reply, as written", turn.reply),
    folded("message", "The message, as the model read it", turn.message),
    folded("system", "The system prompt", system),
    ...(tools ? [folded("tools", "The tools", tools)] : []),
  ];
}

function drawEpisode() {
  const episode = view.matching[view.index], viewer = byId("viewer");
  viewer.hidden = !episode;
  if (!episode) return;
  const button = (text, turn, more = {}) => html("button", {
    click: () => stepTo(turn), disabled: turn < 0 || turn >= episode.turns.length ? "" : false, ...more,
  }, text);
  viewer.replaceChildren(
    html("div", { class: "bar" },
      html("h3", {}, `${settingOf(episode).tag} · ${episode.name}`),
      episode.truncated && html("span", { class: "note" }, "the context ran out"),
      episode.too_long && html("span", { class: "note" }, "the task does not fit in the context"),
      episode.unanswered && html("span", { class: "note" }, "a request for a reply failed"),
      episode.failed && html("span", { class: "note" }, "the environment failed"), verdict(episode, true)),
    html("div", { class: "turn plan" }, ["strategy", "judgment"].map((id) =>
      id in episode && html("div", { id }, html("h4", {}, id), html("pre", {}, episode[id])))),
    html("div", { class: "steps" },
      button("←", view.turn - 1, { "aria-label": "Previous turn" }),
      episode.turns.map(({ flagged }, turn) => button(`Turn ${turn + 1}${flagged ? " ⚑" : ""}`, turn, { "aria-current": turn === view.turn })),
      button("→", view.turn + 1, { "aria-label": "Next turn" })),
    ...(episode.turns.length ? drawTurn(episode, episode.turns[view.turn]) : []),
  );
}

if (DATA.episodes.length) {
  byId("episodes").hidden = false;
  const choices = {
    source: [...DATA.sources, ...(DATA.sources.length > 1 ? ["all"] : [])],
    tag: ["all", ...new Set(DATA.settings.map((setting) => setting.tag))],
    outcome: Object.keys(OUTCOMES),
  };
  for (const [id, names] of Object.entries(choices)) {
    fill(byId(id), { change: filter }, names.map((name) => html("option", { value: name }, name)));
  }
  document.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step && !event.target.matches("input, select")) stepTo(view.turn + step);
  });
  filter();
}
