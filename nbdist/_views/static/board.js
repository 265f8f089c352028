// The live board. The kernel renders it; this file keeps it up to date in place, and shows a rank on a click.

const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

const MILLISECONDS_UNTIL_DEAF = 2000;

const htmlOf = (model) => `.nbdist[data-board="${CSS.escape(model.get("board"))}"]`;

function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

function element(name, className, ...children) {
  const node = Object.assign(document.createElement(name), { className });
  node.append(...children); // strings become text
  return node;
}

// Replacing the nodes would drop the focus, the scroll position, and a click that is under way.
function morph(target, source) {
  const wanted = [...source.childNodes];
  while (target.childNodes.length > wanted.length) target.lastChild.remove();
  wanted.forEach((fresh, index) => {
    const old = target.childNodes[index];
    if (!old) target.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    } else if (!old.isEqualNode(fresh)) {
      for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
      morph(old, fresh);
    }
  });
}

function inspection(model, tile) {
  const rank = Number(tile.dataset.rank);
  const output = model.get("outputs")[rank];
  const stack = model.get("stacks").find(({ ranks }) => ranks.includes(rank));
  const printed = output ? element("pre", "nbd-text nbd-output", output) : element("p", "nbd-muted", "Nothing yet.");
  return [
    element("strong", "nbd-inspected", tile.title),
    parse(stack?.html ?? ""),
    element("div", "nbd-section", element("div", "nbd-title", "Latest output"), printed),
  ];
}

// After a reload the cell's HTML is the saved one, which the kernel can no longer replace.
function showEnding(model) {
  for (const saved of document.querySelectorAll(htmlOf(model))) saved.replaceWith(parse(model.get("ending")));
}

export default () => {
  // These outlive a view, since clear_output makes a new one.
  let selected = null;
  let press = null;

  function initialize({ model }) {
    model.on("change:ending", () => showEnding(model));
    // The first drawing follows the opening at once. If it has not come, anywidget has given up on this widget.
    const timer = setTimeout(() => model.get("html") || model.send({ hearsNothing: true }), MILLISECONDS_UNTIL_DEAF);
    return () => clearTimeout(timer);
  }

  function render({ model, el }) {
    const root = element("div", "nbd-pinned");
    const hider = element("style", "", `${htmlOf(model)} { display: none; }`);
    el.append(root);
    const measure = () => el.closest(".jp-OutputArea-child")?.style.setProperty("--nbd-height", `${el.offsetHeight}px`);
    new ResizeObserver(measure).observe(root);
    root.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes Enter and the arrows for itself

    function draw() {
      if (!model.get("html")) return; // the updating HTML stays in sight until there is something to take its place
      if (!hider.parentNode) root.before(hider);
      const board = parse(model.get("html"));
      const tiles = [...board.querySelectorAll(".nbd-tile")];
      const chosen = tiles.find((tile) => tile.dataset.rank === selected);
      for (const tile of tiles) {
        tile.setAttribute("aria-pressed", tile === chosen);
        tile.tabIndex = tile === (chosen ?? tiles[0]) ? 0 : -1;
      }
      const hint = element("span", "nbd-muted", "Click a rank for its stack and output.");
      board.querySelector(".nbd-inspector")?.append(...(chosen ? inspection(model, chosen) : [hint]));
      if (press && press.name !== model.get("last_press")) {
        board.querySelector(".nbd-answer")?.replaceChildren(`${press.label} will be heard once the kernel is free…`);
      } else press = null;
      const before = root.querySelector(".nbd-output");
      const follows = !before || before.scrollTop + before.clientHeight >= before.scrollHeight - 4;
      morph(root, board);
      if (follows) root.querySelector(".nbd-output")?.scrollTo(0, 1e9);
    }

    function select(tile) {
      selected = tile?.dataset.rank ?? null;
      draw();
    }

    root.addEventListener("click", ({ target }) => {
      const button = target.closest(".nbd-action:not([aria-disabled])");
      if (button) {
        press = { name: String(Math.random()), label: button.textContent };
        model.send({ action: button.dataset.action, name: press.name });
        draw();
      }
      const tile = target.closest(".nbd-tile");
      if (!tile) return;
      select(tile.dataset.rank === selected ? null : tile);
      tile.focus();
    });
    root.addEventListener("keydown", (event) => {
      const tiles = [...root.querySelectorAll(".nbd-tile")];
      const index = tiles.indexOf(event.target);
      if (index < 0 || !(event.key in STEPS || event.key === "Escape")) return;
      event.preventDefault();
      event.stopPropagation();
      const next = tiles[Math.max(0, Math.min(tiles.length - 1, index + STEPS[event.key]))];
      select(next);
      next?.focus();
    });
    for (const name of ["html", "stacks", "outputs", "last_press"]) model.on(`change:${name}`, draw);
    model.on("change:html", () => {
      // These animations mark the board as out of date, unless each drawing starts them anew.
      for (const animation of root.getAnimations({ subtree: true })) animation.currentTime = 0;
    });
    draw();
  }

  return { initialize, render };
};
