// Steps through the episodes that training saved, and sets those of one group side by side.

const savedBy = new Map(); // source -> step -> group -> episodes
for (const episode of DATA.episodes.filter((x) => "step" in x)) {
  let within = savedBy;
  for (const [key, blank] of [[episode.source, new Map()], [episode.step, new Map()], [episode.group, []]]) {
    if (!within.has(key)) within.set(key, blank);
    within = within.get(key);
  }
  within.push(episode);
}

const signed = (value) => `${value > 0 ? "+" : ""}${short(value)}`;
const savedSteps = () => [...[...savedBy.values()][byId("saved-run").selectedIndex]].sort(([a], [b]) => a - b);

function drawPlayed(episode) {
  const { symbols } = settingOf(episode), { advantage } = episode;
  const state = (message) => drawBoard(message, symbols) ?? html("pre", { class: "said" }, message);
  const turns = episode.turns.map((turn) => html("div", { class: "played" },
    state(turn.message), html("pre", {}, turn.reply),
    html("div", { class: "note" }, "reward" in turn && `Reward ${short(turn.reward)}`,
      "advantage" in turn && ` · advantage ${signed(turn.advantage)}`,
      turn.valid === false && html("span", { class: "lost" }, " · invalid reply"))));
  return html("div", { class: "card" },
    html("div", {}, verdict(episode, true)),
    html("div", { class: "advantage" }, advantage === undefined ? "Not trained on" : `Advantage ${signed(advantage)}`),
    turns, html("div", { class: "played" }, state(episode.last)));
}

function drawGroup(chosen = 0) {
  const steps = savedSteps(), at = +byId("saved-step").value, [step, groups] = steps[at];
  byId("saved-number").textContent = `Step ${step}`;
  byId("saved-back").disabled = at === 0;
  byId("saved-on").disabled = at === steps.length - 1;
  byId("saved-groups").replaceChildren(...[...groups].map(([group, [first]], index) =>
    html("button", { "aria-current": index === chosen, click: () => drawGroup(index) },
      `${settingOf(first).tag} · group ${group} · ${first.kept ? "kept" : "dropped"}`)));
  byId("side-by-side").replaceChildren(...[...groups.values()][chosen].map(drawPlayed));
}

if (savedBy.size) {
  const slider = byId("saved-step");
  const moveTo = (at) => {
    Object.assign(slider, { max: savedSteps().length - 1, value: at });
    drawGroup();
  };
  byId("saved").hidden = false;
  fill(byId("saved-run"), { change: () => moveTo(slider.value) },
    [...savedBy.keys()].map((source) => html("option", {}, DATA.sources[source])));
  slider.addEventListener("input", () => drawGroup());
  byId("saved-back").addEventListener("click", () => moveTo(+slider.value - 1));
  byId("saved-on").addEventListener("click", () => moveTo(+slider.value + 1));
  moveTo(0);
}
