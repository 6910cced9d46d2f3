// SPDX-License-Identifier: MIT OR Apache-2.0

// Adds zooming and searching to a flame graph. Names come from the profiled programs, so they are
// only ever read and written as text, never as markup.
"use strict";

const CHARACTER = 7.25;
const HINT = "Click a frame to zoom, / to search, Escape to reset.";
const picture = document.documentElement;
const [head, search, status, matched] = ["head", "search", "status", "matched"].map((id) =>
  document.getElementById(id),
);

// The SVG lists frames depth first, so a frame's caller is the latest frame of the row before.
const path = [];
const boxes = new Map();
for (const node of document.getElementById("frames").children) {
  const [title, rect, label, brief] = node.children;
  const row = Number(node.dataset.row);
  path[row] = {
    node,
    rect,
    label,
    caller: path[row - 1],
    tip: title.textContent,
    name: title.textContent.slice(0, Number(node.dataset.length)),
    brief: brief.textContent,
    left: parseFloat(rect.getAttribute("x")),
    width: parseFloat(rect.getAttribute("width")),
  };
  boxes.set(node, path[row]);
}
const all = path[0];
let zoomed = all;

// Returns as much of `name` as fits in `pixels`, or else of its shortened form, `brief`.
function fit(name, pixels, brief) {
  const room = Math.floor((pixels - 4) / CHARACTER);
  if (name.length <= room) return name;
  if (brief) return fit(brief, pixels);
  return room < 3 ? "" : name.slice(0, room - 1) + "…";
}

// Stretches the zoomed frame and its callees over the whole width, and hides unrelated frames.
function draw() {
  const callers = new Set();
  for (let box = zoomed.caller; box; box = box.caller) callers.add(box);
  const pixels = picture.getBoundingClientRect().width / 100;
  for (const box of boxes.values()) {
    box.inside = box === zoomed || Boolean(box.caller?.inside);
    box.node.classList.toggle("caller", callers.has(box));
    box.node.classList.toggle("hidden", !box.inside && !callers.has(box));
    if (!box.inside && !callers.has(box)) continue;
    const left = box.inside ? (100 * (box.left - zoomed.left)) / zoomed.width : 0;
    const width = box.inside ? (100 * box.width) / zoomed.width : 100;
    box.rect.setAttribute("x", left + "%");
    box.rect.setAttribute("width", width + "%");
    box.label.setAttribute("x", left + "%");
    box.label.textContent = fit(box.name, width * pixels, box.brief);
  }
}

function matcher(query) {
  if (/^\/.+\/$/.test(query)) {
    const pattern = new RegExp(query.slice(1, -1));
    return (name) => pattern.test(name);
  }
  return (name) => query !== "" && name.toLowerCase().includes(query.toLowerCase());
}

// Highlights the frames that match the search, and shows their combined share.
function mark() {
  let matches;
  try {
    matches = matcher(search.value);
  } catch {
    matched.textContent = "Not a regexp";
    return;
  }
  let share = 0;
  for (const box of boxes.values()) {
    const hit = box !== all && matches(box.name);
    // If one of a frame's callers matches too, that caller's share already includes the frame.
    if (hit && !box.caller.counted) share += box.width;
    box.counted = hit || Boolean(box.caller?.counted);
    box.node.classList.toggle("match", hit);
  }
  matched.textContent = search.value === "" ? "" : `Matched: ${share.toFixed(1)}%`;
}

picture.addEventListener("click", (event) => {
  zoomed = boxes.get(event.target.parentNode) ?? zoomed;
  draw();
});
picture.addEventListener("mouseover", (event) => {
  const tip = boxes.get(event.target.parentNode)?.tip ?? HINT;
  status.textContent = fit(tip, picture.getBoundingClientRect().width);
});
search.addEventListener("input", mark);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    [zoomed, search.value] = [all, ""];
    search.blur();
    mark();
    draw();
  } else if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.focus({ preventScroll: true });
  }
});
addEventListener("resize", draw);
addEventListener("scroll", () => head.setAttribute("transform", `translate(0 ${scrollY})`));

picture.setAttribute("width", "100%");
status.textContent = HINT;
draw();
