// Utilities for both the video pages and the index.
const data = JSON.parse(document.body.dataset.page);
const $ = selector => document.querySelector(selector);
const AUDIO_VISUAL = "audio-visual";
const MODALITY_LABELS = {"audio": "heard", "visual": "seen", [AUDIO_VISUAL]: "heard and seen"};
const normalizeName = name => name.normalize("NFKC").toLowerCase().replaceAll("_", " ").trim().replace(/\s+/g, " ");

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function formatTime(time) {
  const milliseconds = Math.round(1000 * time), seconds = Math.floor(milliseconds / 1000);
  const fraction = String(milliseconds % 1000 / 1000).slice(1);
  const padTwoDigits = number => String(Math.floor(number)).padStart(2, "0");
  const hours = Math.floor(seconds / 3600);
  const minutes = hours ? `${hours}:${padTwoDigits(seconds / 60 % 60)}` : Math.floor(seconds / 60);
  return `${minutes}:${padTwoDigits(seconds % 60)}${fraction}`;
}

// Returns the table that `avvp review --load` reads. Each event is [label, modality, onset, offset, confidence].
// A review's optional `edit` metadata goes in its first row.
function formatReviewTable(reviews) {
  const quoteCell = cell => `"${String(cell ?? "").replaceAll('"', '""')}"`;
  const lines = ["filename\tonset\toffset\tevent_labels\tmodality\treviewed\tconfidence\tedit"];
  for (const {name, events, reviewed, edit} of reviews) {
    for (const [index, [label, modality, onset, offset, confidence]] of (events.length ? events : [[]]).entries()) {
      const cells = [name, onset, offset, label, modality, reviewed ? "yes" : "no", confidence, index ? "" : JSON.stringify(edit)];
      lines.push(cells.map(quoteCell).join("\t"));
    }
  }
  return `${lines.join("\n")}\n`;
}

$("#read-only").hidden = data.served;
