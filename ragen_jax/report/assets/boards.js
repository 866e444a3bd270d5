// Draws the board that a message holds, in cells of 20 units.

const tile = (color) => svg("rect", { width: 20, height: 20, fill: color, stroke: "white", "stroke-opacity": 0.35, "stroke-width": 0.6 });
const disc = (r, color, style = {}) => svg("circle", { cx: 10, cy: 10, r, fill: color, ...style });
const PARTS = {
  wall: () => tile("#4a5563"),
  floor: () => tile("#efe9dc"),
  ice: () => tile("#d6ecf8"),
  target: () => [disc(7.6, "none", { stroke: "#d1493f", "stroke-width": 1.6 }), disc(2.2, "#d1493f")],
  box: (color = "#dd9a3c") => [
    svg("rect", { x: 3, y: 3, width: 14, height: 14, rx: 1.5, fill: color }),
    svg("path", { d: "M5 5h10v10H5zl10 10M15 5L5 15", fill: "none", stroke: "black", opacity: 0.25 }),
  ],
  placed: () => PARTS.box("#3fa569"),
  hole: () => disc(7.6, "#23364d"),
  goal: () => svg("path", { d: "M5 18V2l12 4.5L6.6 10.4V18z", fill: "#1f9d55" }),
  player: () => [
    disc(5.8, "#0b6bb3", { stroke: "white" }),
    ...[8, 12].map((cx) => disc(1, "white", { cx, cy: 9 })),
  ],
};
const CELLS = new Map(Object.entries({
  wall: ["wall"],
  floor: ["floor"],
  target: ["floor", "target"],
  box: ["floor", "box"],
  "box on target": ["floor", "placed"],
  "player on target": ["floor", "target", "player"],
  ice: ["ice"],
  hole: ["ice", "hole"],
  goal: ["ice", "goal"],
  "player in hole": ["ice", "hole", "player"],
  "player on goal": ["ice", "goal", "player"],
}));

// The last run of lines that are all symbols and have a player, as the kind of each cell.
function findBoard(message, symbols) {
  const kinds = new Map(symbols);
  let board = null, rows = [];
  for (const text of [...message.split("\n"), ""]) {
    const row = [...text].map((symbol) => kinds.get(symbol));
    if (row.length && row.every(Boolean)) {
      rows.push(row);
    } else {
      if (rows.flat().some((kind) => kind.startsWith("player"))) board = rows;
      rows = [];
    }
  }
  return board;
}

function drawSudoku(message) {
  const rows = message.split("\n").filter((line) => /^[.1-9]( [.1-9])+$/.test(line)).map((line) => line.split(" "));
  const size = rows.length, side = Math.sqrt(size);
  if (![4, 9].includes(size) || rows.some((row) => row.length !== size)) return null;
  const cells = rows.map((row, y) => row.map((value, x) => svg("g", { transform: `translate(${20 * x} ${20 * y})`, "data-kind": "cell" },
    tile((Math.floor(x / side) + Math.floor(y / side)) % 2 ? "#d6ecf8" : "#efe9dc"),
    value !== "." && svg("text", { x: 10, y: 14.5, "text-anchor": "middle", style: "font-size: 13px; fill: #23364d" }, value))));
  return svg("svg", { viewBox: `0 0 ${20 * size} ${20 * size}`, role: "img", "aria-label": "board" }, cells);
}

function draw2048(message) {
  if (!message.includes("Current 2048 Grid:")) return null;
  const rows = [...message.matchAll(/^Row \d: \[(\d+(?:, \d+)+)\]$/gm)].map(([, row]) => row.split(", "));
  if (!rows.length || rows.some((row) => row.length !== rows.length)) return null;
  const cells = rows.map((row, y) => row.map((value, x) => {
    const doublings = Math.min(Math.log2(value), 12), size = Math.min(11, 28 / value.length);
    const style = `font-size: ${size}px; fill: ${doublings > 6 ? "white" : "#23364d"}`;
    return svg("g", { transform: `translate(${20 * x} ${20 * y})`, "data-kind": "tile" },
      tile(value === "0" ? "#efe9dc" : `hsl(${52 - 4 * doublings} 80% ${88 - 5 * doublings}%)`),
      value !== "0" && svg("text", { x: 10, y: 10 + 0.35 * size, "text-anchor": "middle", style }, value));
  }));
  return svg("svg", { viewBox: `0 0 ${20 * rows.length} ${20 * rows.length}`, role: "img", "aria-label": "board" }, cells);
}

const STICKERS = { W: "#fafafa", O: "#f08a24", G: "#1f9d55", R: "#d1493f", B: "#0b6bb3", Y: "#f5d328" };
const NET = { U: [1, 0], L: [0, 1], F: [1, 1], R: [2, 1], B: [3, 1], D: [1, 2] }; // each face's column and row

// The cube unfolded. A sticker has its letter too, for readers who cannot tell the colors apart.
function drawCube(message) {
  const faces = [...message.matchAll(/^\w+ \(([ULFRBD])\): +\[([WOGRBY]), ([WOGRBY])\]\n \[([WOGRBY]), ([WOGRBY])\]$/gm)];
  if (faces.length !== 6) return null;
  const cells = faces.map(([, face, ...colors]) => colors.map((color, at) => {
    const x = 42 * NET[face][0] + 20 * (at % 2), y = 42 * NET[face][1] + 20 * (at >> 1);
    const style = `font-size: 10px; fill: ${"GRB".includes(color) ? "white" : "#23364d"}`;
    return svg("g", { transform: `translate(${x} ${y})`, "data-kind": "sticker" },
      svg("rect", { width: 20, height: 20, rx: 2, fill: STICKERS[color], stroke: "#23364d" }),
      svg("text", { x: 10, y: 13.5, "text-anchor": "middle", style }, color));
  }));
  return svg("svg", { viewBox: "-1 -1 168 126", role: "img", "aria-label": "board" }, cells);
}

function drawBoard(message, symbols) {
  const board = findBoard(message, symbols);
  if (!board) return drawSudoku(message) ?? draw2048(message) ?? drawCube(message);
  const ground = symbols.some(([, kind]) => kind === "ice") ? "ice" : "floor";
  const cells = board.map((row, y) => row.map((kind, x) => {
    const parts = kind === "player" ? [ground, "player"] : CELLS.get(kind) ?? [ground];
    return svg("g", { transform: `translate(${20 * x} ${20 * y})`, "data-kind": kind }, parts.map((part) => PARTS[part]()));
  }));
  const columns = extent(board.map((row) => row.length))[1];
  return svg("svg", { viewBox: `0 0 ${20 * columns} ${20 * board.length}`, role: "img", "aria-label": "board" }, cells);
}
