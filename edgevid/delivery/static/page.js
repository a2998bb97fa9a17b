// Labels and names are the user's text: they reach the page through textContent only.
"use strict";

const PERIOD_MS = 200;
const PATIENCE_MS = 5000;
const cards = new Map();
let shownEvents = "";

const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.firstElementChild.cloneNode(true);
const percent = (share) => `${Math.round(100 * share)}%`;

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text, title: text });
}

function bar({ output, label, score, threshold }, several) {
  const row = copyOf("bar");
  row.querySelector(".label").textContent = several ? `${output}: ${label}` : label;
  row.querySelector(".score").textContent = percent(score);
  row.querySelector(".fill").style.width = percent(score);
  const mark = row.querySelector(".threshold");
  mark.hidden = threshold === null;
  mark.style.left = percent(threshold);
  return row;
}

function showPicture(card, { number, time, seen }) {
  const frame = card.querySelector(".frame");
  const image = frame.querySelector("img");
  if (!seen) return;
  const [left, top, right, bottom] = seen;
  const inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`);
  frame.querySelector(".seen").style.inset = inset.join(" ");
  const address = `picture/${number}.jpg?${time}`;
  const box = card.getBoundingClientRect();
  const inView = box.bottom > 0 && box.top < innerHeight;
  const failed = image.complete && !image.naturalWidth;
  if (inView && image.complete && (failed || image.getAttribute("src") !== address)) {
    image.onload = () => {
      frame.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
      frame.hidden = false;
    };
    image.src = address;
  }
}

function showSource(source) {
  if (!cards.has(source.number)) {
    cards.set(source.number, byId("sources").appendChild(copyOf("source")));
  }
  const card = cards.get(source.number);
  const { stats, scores } = source;
  const several = scores.some(({ output }) => output !== scores[0].output);
  card.dataset.state = source.ended ? "ended" : stats.state;
  card.classList.toggle("filling", !source.ready);
  Object.assign(card.querySelector(".name"), { textContent: source.name, title: source.name });
  card.querySelector(".state").textContent = card.dataset.state;
  card.querySelector(".open").replaceChildren(...source.open.map((text) => element("bdi", text)));
  card.querySelector(".bars").replaceChildren(...scores.map((score) => bar(score, several)));
  const speed = [`model at ${stats.fps.toFixed(0)} fps`, `${stats.latency_ms.toFixed(1)} ms latency`];
  card.querySelector(".stats").textContent = [
    ...(stats.state === "lost" ? [] : speed),
    `${stats.memory_mb.toFixed(0)} MB in all`,
    `${stats.dropped} dropped`,
    `${stats.reconnects} reconnects`,
  ].map((part) => part.replaceAll(" ", "\u00a0")).join(" · ");
  showPicture(card, source);
}

function eventRow({ start, start_utc, end, label, source, confidence }) {
  const row = document.createElement("tr");
  const moment = start_utc && new Date(start_utc);
  const when = moment ? moment.toLocaleTimeString([], { hour12: false }) : `${start.toFixed(1)} s`;
  const length = end === null ? "now" : `${(end - start).toFixed(1)} s`;
  row.classList.toggle("going", end === null);
  for (const text of [when, label, source, length, percent(confidence)]) {
    row.insertCell().append(element("bdi", text));
  }
  if (moment) row.querySelector("bdi").title = moment.toLocaleString();
  return row;
}

function show({ sources, events }) {
  for (const [number, card] of cards) {
    if (!sources.some((source) => source.number === number)) {
      card.remove();
      cards.delete(number);
    }
  }
  sources.forEach(showSource);
  if (JSON.stringify(events) !== shownEvents) {
    shownEvents = JSON.stringify(events);
    byId("events").replaceChildren(...events.map(eventRow));
    byId("quiet").hidden = events.length > 0;
  }
}

async function poll() {
  if (!document.hidden) {
    const state = await fetch("state.json", { signal: AbortSignal.timeout(PATIENCE_MS) })
      .then((reply) => reply.json())
      .catch(() => null);
    document.body.classList.toggle("down", !state);
    byId("link").textContent = state ? "live" : "no connection: this is not live";
    setTimeout(poll, state ? PERIOD_MS : 1000);
    if (state) show(state);
  } else {
    setTimeout(poll, PERIOD_MS);
  }
}

poll();
