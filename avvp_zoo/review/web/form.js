// The event form. Its dirty fields are a draft, which Enter or the next action applies. Redrawing keeps them.
const form = $("form"), fields = form.elements;
const TIME_FIELDS = ["onset", "offset"];
const dirtyFields = new Set();
const hasDraft = () => [...dirtyFields].some(name => getSelectedEvent() || (name !== "modality" && fields[name].value.trim()));
const setStatus = text => { $("#status").textContent = text; };
const getClassNames = () => [...new Set([...data.classes, ...data.addedClasses, ...state.events.map(event => event.label)])];

// Parses 75, 1:15 or 0:01:15 as seconds, and anything else as NaN.
function parseTime(text) {
  if (!/^\d+(:[0-5]?\d){0,2}([.,]\d+)?$/.test(text.trim())) return NaN;
  return text.replace(",", ".").split(":").reduce((sum, field) => 60 * sum + Number(field), 0);
}

function fillTimeFields() {
  const now = Math.min(snapDown(video.currentTime), LAST_ONSET);
  const span = getSelectedEvent() ?? {onset: now, offset: now + SEGMENT_SECONDS};
  for (const name of TIME_FIELDS) {
    if (!dirtyFields.has(name)) fields[name].value = formatTime(span[name]);
  }
}

function drawForm() {
  const event = getSelectedEvent();
  if (!dirtyFields.has("label")) fields.label.value = event?.label ?? "";
  if (!dirtyFields.has("modality") && event) fields.modality.value = event.modality;
  fillTimeFields();
  $("#apply").textContent = event ? "Apply" : "Add";
  $("#classes").replaceChildren(...getClassNames().map(value => createElement("option", {value})));
}

function findFormError(label, onset, offset) {
  if (!label) return "Give the event a class.";
  for (const name of TIME_FIELDS) {
    const [text, minutes, seconds] = fields[name].value.trim().match(/^(\d+)[.,]([0-5]\d)$/) ?? [];
    if (!text) continue;
    const hint = `“${text}” is ambiguous. Write ${minutes}:${seconds} for minutes and seconds`;
    if (Number.isInteger(SEGMENT_SECONDS)) return `${hint}, or write whole seconds.`;
    if (parseTime(`${minutes}:${seconds}`) <= END_TIME) return `${hint}, or ${formatTime(parseTime(text))} for seconds.`;
  }
  if (Number.isNaN(onset + offset)) return "Write a time as 75, 1:15 or 0:01:15.";
  if (onset >= END_TIME || offset > Math.ceil(Math.max(data.seconds, END_TIME))) {
    return `The video ends at ${formatTime(END_TIME)}.`;
  }
  return offset <= onset ? "An event must end after it starts." : null;
}

// Adds the form's event or updates the selected one, and returns it. Returns null if the form is invalid.
function applyForm() {
  const name = fields.label.value.trim(), current = getSelectedEvent();
  const knownLabel = getClassNames().find(className => normalizeName(className) === normalizeName(name));
  const label = knownLabel ?? name;
  const [onset, offset] = TIME_FIELDS.map(key => current && !dirtyFields.has(key) ? current[key] : parseTime(fields[key].value));
  const error = findFormError(label, onset, offset);
  setStatus(error ?? "");
  if (error) return null;
  // An untouched time is kept, because it may come from a review on other segments.
  const snappedOnset = current && !dirtyFields.has("onset") ? onset : Math.min(snapDown(onset), LAST_ONSET);
  const snappedOffset = current && !dirtyFields.has("offset") ? offset : snapUp(Math.max(offset, snappedOnset + 0.001));
  const span = {onset: snappedOnset, offset: Math.min(snappedOffset, END_TIME)};
  const event = {label, modality: fields.modality.value, ...span};
  const isRounded = Math.max(onset - snappedOnset, snappedOffset - offset) > SNAP_TOLERANCE;
  const unit = SEGMENT_SECONDS === 1 ? "whole seconds" : `segments of ${SEGMENT_SECONDS} s`;
  dirtyFields.clear();
  if (current) updateSelectedEvent(event, {merge: true});
  else addEvent(event);
  drawPage();
  setStatus([
    knownLabel ? "" : `“${label}” is a new class.`,
    isRounded ? `Rounded to ${unit}: ${formatTime(span.onset)} to ${formatTime(span.offset)}.` : "",
  ].join(" ").trim());
  return event;
}

// Applies any draft before another action, and returns whether that action may proceed.
function applyDraft() {
  if (!hasDraft()) return true;
  if (!getSelectedEvent() && !dirtyFields.has("offset")) setStatus("The new event is not added yet. Press Add.");
  else if (applyForm()) return true;
  $("#status").append(" Undo discards what you typed.");
  drawPage();
  return false;
}

function discardDraft() {
  dirtyFields.clear();
  setStatus("");
  drawPage();
}

form.oninput = ({target}) => {
  dirtyFields.add(target.name);
  drawControls();
};
form.onsubmit = submitEvent => {
  submitEvent.preventDefault();
  const event = applyForm();
  if (!event) return;
  if (!isInView(event)) seekTo(event.onset);
  if (getSelectedEvent()) {
    document.activeElement.blur();
    focusSelection();
  } else {
    fields.label.focus();  // ready for the next event
  }
};
// The second click of a double click must not add anything.
$("#apply").onclick = click => click.detail < 2;
if (MODALITIES.length === 1) {
  fields.modality.replaceChildren(fields.modality.querySelector(`[value=${MODALITIES[0]}]`));
  for (const hint of document.querySelectorAll(".bimodal")) hint.hidden = true;
}
fields.modality.value = data.modalities[0];
if (!Number.isInteger(SEGMENT_SECONDS)) form.style.setProperty("--fraction-width", "1.3rem");
