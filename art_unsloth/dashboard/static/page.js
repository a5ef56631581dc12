// The browser's side of page.py. Gradio runs this with `element`, `trigger` and `server` in scope.

const IN_ADDRESS = "tab preset lab task run plots from to read step show use checkpoint".split(" ");
const NOT_KEPT = "message saving save-as resume-to steps to-run add-plot force wandb".split(" ");
const store = `${element.querySelector("[data-store]").dataset.store}:`;
const id = Math.random().toString(36).slice(2);
const flags = document.body.classList;

// ---- The state

const state = {};
let version = 0; // counts the changes that the drawn tab may not show yet

function write(name, value) {
  if (value === null) delete state[name];
  else state[name] = value;
  if (IN_ADDRESS.includes(name) || NOT_KEPT.includes(name)) return;
  try {
    if (value === null) localStorage.removeItem(store + name);
    else localStorage.setItem(store + name, value);
  } catch {
    flags.add("full");
  }
}

function apply(changes) {
  const before = tab();
  for (const [name, value] of changes) {
    const names = name.endsWith("/") ? Object.keys(state).filter((x) => x.startsWith(name)) : [name];
    for (const each of names) write(each, value);
  }
  const address = new URL(location);
  for (const name of IN_ADDRESS) {
    if (name in state) address.searchParams.set(name, state[name]);
    else address.searchParams.delete(name);
  }
  if (address.href !== location.href) history.replaceState(null, "", address);
  if (tab() !== before) {
    if (window.panels?.[before]) window.panels[before].value = "";
    drawn = {};
    trigger("select");
  }
  showState();
}

function change(changes, delay = 0) {
  if (Object.keys(changes).join() === "tab" && changes.tab === tab()) return;
  version += 1;
  flags.add("pending");
  apply([["message", null], ...Object.entries(changes)]);
  refreshIn(delay);
}

const tab = () => state.tab ?? "start";

// ---- Asking the server

let drawn = {}; // the last reply that had a tab in it
let timer;
let isAsking = false;
let actions = Promise.resolve();
const awaited = new Set();

async function ask(request) {
  const late = new Promise((resolve) => setTimeout(resolve, 60_000));
  const reply = await Promise.race([server.respond({ id, state, ...request }).catch(() => {}), late]);
  flags.toggle("offline", !reply?.changes);
  return reply?.changes && reply;
}

function refreshIn(milliseconds) {
  clearTimeout(timer);
  timer = setTimeout(refresh, milliseconds);
}

async function refresh() {
  if (isAsking || document.hidden) return;
  isAsking = true;
  const [asked, box] = [version, document.activeElement];
  const reply = await ask({ shown: drawn.shown, focus: box?.selectionStart == null ? null : box.name });
  isAsking = false;
  // The reply is to a state that has changed since, so it must not land on what is open now.
  if (asked !== version) return refreshIn(reply ? 0 : 1000);
  if (reply) {
    flags.toggle("broken", Boolean(reply.is_broken));
    flags.remove("pending");
    if ("html" in reply) drawn = reply;
    if ("html" in reply) draw();
    apply(reply.changes);
  }
  refreshIn(1000 * (reply?.seconds ?? 1));
}

// Actions go one after another, and a second click on one that is under way does nothing.
function act(call, anyway = false) {
  if (awaited.has(call)) return;
  awaited.add(call);
  actions = actions.then(async () => {
    const action = JSON.parse(call);
    const reply = await ask({ action, anyway });
    awaited.delete(call);
    version += 1;
    if (reply && !reply.is_broken) apply(reply.changes);
    else if (reply) say(action[0], "That failed unexpectedly.", "The dashboard's terminal says why.");
    else say(action[0], "The dashboard did not answer.", "See whether it was done, or try again.");
    refreshIn(0);
  });
}

function say(by, cause, fix, tone = "bad") {
  change({ message: JSON.stringify({ by, tone, problems: [{ cause, fix }] }) });
}

async function uploadFile(input) {
  const [file, by] = [input.files[0], input.dataset.upload];
  const body = file.size > input.dataset.limit ? null : file;
  say(by, `Uploading ${file.name}…`, "", "plain");
  try {
    const query = new URLSearchParams({ name: file.name, size: file.size });
    const reply = await (await fetch(`upload?${query}`, { method: "PUT", body })).json();
    if (!reply.path) return say(by, reply.problems[0].cause, reply.problems[0].fix);
    change({});
    act(JSON.stringify([by, reply.path]));
  } catch {
    say(by, "The upload broke off.", "Try again.");
  } finally {
    input.value = "";
  }
}

// ---- Drawing

const controlsNamed = (name) => [...document.querySelectorAll(`.panel [name="${CSS.escape(name)}"]`)];

function draw() {
  const panel = window.panels?.[tab()];
  if (!panel || drawn.html === undefined) return;
  const box = document.activeElement;
  const { name, selectionStart, selectionEnd } = box ?? {};
  const place = name ? controlsNamed(name).indexOf(box) : -1;
  panel.value = drawn.html;
  // Gradio now changes the old elements into the new ones, by their position alone.
  queueMicrotask(() => {
    showState();
    const same = place < 0 ? null : (controlsNamed(name)[place] ?? controlsNamed(name)[0]);
    if (same && same !== document.activeElement) {
      same.focus({ preventScroll: true });
      if (selectionStart != null && same.selectionStart != null) {
        same.setSelectionRange(selectionStart, selectionEnd);
      }
    }
    if (drawn.plots) drawPlots(drawn.plots, change);
  });
}

function showState() {
  for (const control of document.querySelectorAll(".panel [data-value]")) {
    const value = state[control.name] ?? control.dataset.value;
    if (control.type === "checkbox") control.checked = value === "true";
    else if (control.value !== value) control.value = value;
  }
  for (const fold of document.querySelectorAll(".panel [data-fold]")) {
    fold.open = "open" in fold.dataset || fold.dataset.fold in state;
  }
}

// ---- What the user does

const setsOf = (control) => JSON.parse(control.dataset.set ?? "{}");

document.addEventListener("input", ({ target }) => {
  if (target.dataset.upload && target.files.length) return uploadFile(target);
  if (target.dataset.value === undefined) return;
  const value = target.type === "checkbox" ? String(target.checked) : target.value;
  change({ ...setsOf(target), [target.name]: value }, target.selectionStart == null ? 0 : 150);
});

document.addEventListener("click", ({ target }) => {
  const control = target.closest("button[data-act], [data-focus], [data-reset], [data-set]:not([name])");
  if (!control) return;
  const { act: call, anyway, focus, reset } = control.dataset;
  if (reset !== undefined) {
    change(Object.fromEntries(Object.keys(state).filter((x) => x !== "tab").map((x) => [x, null])));
  } else if (focus) {
    const box = controlsNamed(focus).at(-1);
    for (let fold = box; (fold = fold?.parentElement.closest("details")); ) fold.open = true;
    box?.focus({ preventScroll: true });
    box?.scrollIntoView({ block: "center" });
  } else {
    change(setsOf(control));
    if (call) act(call, anyway !== undefined);
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (!event.target.dataset.enter) return;
  event.preventDefault();
  change({});
  act(event.target.dataset.enter);
});

const remember = ({ target }) => target.dataset.fold && write(target.dataset.fold, target.open ? "" : null);
document.addEventListener("toggle", remember, true);
document.addEventListener("visibilitychange", () => refreshIn(0));

// Another tab of this browser has changed a draft or the chat, which this one must not overwrite.
window.addEventListener("storage", ({ key, newValue }) => {
  const name = key?.startsWith(store) ? key.slice(store.length) : "";
  if (!/^(draft\/.*\/(text|version)$|chat\/)/.test(name)) return;
  if (newValue === null) delete state[name];
  else state[name] = newValue;
  version += 1;
  refreshIn(0);
});

// ---- The start

for (const [key, value] of Object.entries(localStorage)) {
  if (key.startsWith(store)) state[key.slice(store.length)] = value;
}
for (const [name, value] of new URL(location).searchParams) {
  if (IN_ADDRESS.includes(name)) state[name] = value;
}
window.page = { change, draw, tab };
trigger("select");
refresh();
