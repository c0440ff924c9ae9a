// Rendering the timelines for the time range in `view`.
const video = $("video"), main = $("main");
// The view pans and zooms in seconds, or in segments if those are shorter.
const VIEW_UNIT = Math.min(SEGMENT_SECONDS, 1), MIN_VIEW_SECONDS = 10 * VIEW_UNIT, MAX_ROWS = 12;
const TICK_INTERVALS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 18000];
const roundToViewUnit = time => roundTime(Math.round(time / VIEW_UNIT) * VIEW_UNIT);
const view = {start: 0, span: Math.min(END_TIME, (main.clientWidth < 600 ? 30 : 120) * VIEW_UNIT)};
const collator = new Intl.Collator(undefined, {numeric: true});
const formatViewPercent = seconds => `${100 * seconds / view.span}%`;
const isInView = event => event.offset > view.start && event.onset < view.start + view.span;
// A row stays after its last event is deleted, so that the layout does not shift under the pointer.
let rows = new Map(), bars = [];
const userAddedRows = [];

function positionBar(bar, {onset, offset}) {
  const start = Math.max(onset, view.start - 1), end = Math.min(offset, view.start + view.span + 1);
  Object.assign(bar.style, {left: formatViewPercent(start - view.start), width: formatViewPercent(end - start)});
}

function createBar(event, width) {
  const isOverlap = event.modality === AUDIO_VISUAL, confidence = event.confidence?.toFixed(2);
  const origin = isOverlap ? "" : confidence ? `, confidence ${confidence}` : ", set by a person";
  const times = `${formatTime(event.onset)} to ${formatTime(event.offset)}`;
  const title = `${event.label}, ${MODALITY_LABELS[event.modality]}: ${times}${origin}`;
  const pixels = (event.offset - event.onset) / view.span * width;
  const text = isOverlap ? "" : confidence ? pixels > 50 ? confidence : "" : pixels > 20 ? "✎" : "";
  const bar = createElement(isOverlap ? "span" : "button", {className: "event", title, ariaLabel: title, event}, text);
  positionBar(bar, event);
  bars.push(bar);
  return bar;
}

function createPredictionLine(event) {
  const line = createElement("span", {className: "prediction-line"});
  positionBar(line, event);
  return line;
}

function computeOverlaps(byRow) {
  return [...byRow.values()].flat().filter(event => event.modality === "audio").flatMap(audioEvent =>
    (byRow.get(`visual:${audioEvent.label}`) ?? []).map(visualEvent => ({
      label: audioEvent.label,
      modality: "audio-visual",
      onset: Math.max(audioEvent.onset, visualEvent.onset),
      offset: Math.min(audioEvent.offset, visualEvent.offset),
    })).filter(overlap => overlap.onset < overlap.offset));
}

// Returns the rows to drag new events on. With many classes, only those that have a row in either modality get one.
function getEditableRows() {
  const classNames = getClassNames();
  const labels = classNames.length <= MAX_ROWS ? classNames : rows.size <= MAX_ROWS ? [...rows.values()].map(row => row.label) : [];
  return [...labels.flatMap(label => data.modalities.map(modality => ({label, modality}))), ...userAddedRows];
}

function drawRowPickers() {
  const classNames = getClassNames().sort(collator.compare);
  for (const picker of document.querySelectorAll(".row-picker")) {
    const labels = classNames.filter(label => !rows.has(getRowKey({label, modality: picker.dataset.modality})));
    picker.replaceChildren(picker.options[0], ...labels.map(value => createElement("option", {value}, value)));
    picker.selectedIndex = 0;
    picker.parentElement.hidden = !data.served || !labels.length;
  }
}

function drawRows() {
  const byRow = new Map(), width = $(".axis .track").clientWidth;
  const addToRow = event => byRow.get(getRowKey(event))?.push(event) ?? byRow.set(getRowKey(event), [event]);
  const visible = sortEvents(state.events.filter(isInView));
  const visiblePredictions = $("#show-prediction").checked ? predictedEvents.filter(isInView) : [];
  const hasFewRows = new Set(state.events.map(getRowKey)).size <= MAX_ROWS;
  for (const {label, modality} of [...(hasFewRows ? state.events : visible), ...visiblePredictions]) {
    rows.set(getRowKey({label, modality}), {label, modality});
  }
  if (data.served) for (const row of getEditableRows()) rows.set(getRowKey(row), row);
  visible.forEach(addToRow);
  const overlaps = computeOverlaps(byRow);
  overlaps.forEach(addToRow);
  const displayedRows = [...new Map([...rows, ...overlaps.map(event => [getRowKey(event), event])]).values()];
  bars = [];
  for (const sectionModality of ["audio", "visual", "audio-visual"]) {
    const sectionRows = displayedRows.filter(row => row.modality === sectionModality);
    sectionRows.sort((a, b) => collator.compare(a.label, b.label));
    const rowElements = sectionRows.map(row => createElement(
      "div", {className: "row"}, createElement("bdi", {title: row.label}, row.label),
      createElement("div", {className: "track", row},
        ...(byRow.get(getRowKey(row)) ?? []).map(event => createBar(event, width)),
        ...visiblePredictions.filter(event => isSameRow(event, row)).map(createPredictionLine)),
    ));
    const placeholder = createElement("p", {className: "note"}, "No events.");
    const isRequired = sectionModality === AUDIO_VISUAL
      ? data.modalities.length > 1
      : data.modalities.includes(sectionModality);
    $(`section.${sectionModality} div`).replaceChildren(...(rowElements.length ? rowElements : [placeholder]));
    $(`section.${sectionModality}`).hidden = !rowElements.length && !isRequired;
  }
}

function drawAxis() {
  const step = TICK_INTERVALS.find(step => step >= VIEW_UNIT && view.span / step <= 10.5), ticks = [];
  for (let time = Math.ceil(view.start / step) * step; time <= view.start + view.span; time += step) {
    ticks.push(createElement("i", {style: `left:${formatViewPercent(time - view.start)}`}, formatTime(time)));
  }
  $(".axis .track").replaceChildren(...ticks);
}

function drawOverview() {
  $("#navigator").hidden = END_TIME <= 2 * MIN_VIEW_SECONDS;
  const [start, end, duration] = [view.start, view.start + view.span, END_TIME].map(formatTime);
  $("#view-range").textContent = `${start} to ${end} of ${duration}`;
  const canvas = $("#overview"), context = canvas.getContext("2d");
  const scale = canvas.width / END_TIME, half = canvas.height / 2;
  context.clearRect(0, 0, canvas.width, canvas.height);
  for (const {modality, onset, offset} of state.events) {
    context.fillStyle = modality === "audio" ? "#0072b244" : "#b84f0044";
    context.fillRect(onset * scale, modality === "audio" ? 0 : half, Math.max(1, (offset - onset) * scale), half);
  }
  Object.assign(context, {lineWidth: 4, strokeStyle: getComputedStyle(main).color});
  context.strokeRect(view.start * scale, 2, view.span * scale, canvas.height - 4);
}

let isFocusing = false;

function focusSelection() {
  isFocusing = true;
  $(".event.selected")?.focus();
  isFocusing = false;
}

function drawControls() {
  $("#reviewed").checked = state.reviewed;
  $("#delete").disabled = !state.selected.length;
  $("#undo").disabled = !undoStack.length && !hasDraft();
  $("#redo").disabled = !redoStack.length || hasDraft();
  $("#unchecked").hidden = state.reviewed || !data.unconfirmed.flat().length;
  $("#prediction-changed").hidden = state.prediction === data.prediction;
  drawSaveState();
}

function drawPage() {
  const hadFocus = main.contains(document.activeElement) && document.activeElement.event;
  drawRows();
  drawRowPickers();
  drawAxis();
  drawOverview();
  for (const bar of bars) bar.classList.toggle("selected", state.selected.includes(bar.event));
  drawForm();
  if (hadFocus) focusSelection();
  drawControls();
  drawPlayhead();
}

function setView(start, span = view.span) {
  view.span = clamp(roundToViewUnit(span), Math.min(MIN_VIEW_SECONDS, END_TIME), END_TIME);
  view.start = clamp(roundToViewUnit(start), 0, END_TIME - view.span);
  rows = new Map();
  drawPage();
}

function bringIntoView(time) {
  const viewEnd = roundTime(view.start + view.span);
  if (time < view.start || (time >= viewEnd && viewEnd < END_TIME)) setView(time - view.span / 10);
}

function drawPlayhead() {
  const now = video.currentTime;
  main.style.setProperty("--playhead", formatViewPercent(Math.min(now, END_TIME) - view.start));
  for (const bar of bars) bar.classList.toggle("active", bar.event.onset <= now && now < bar.event.offset);
}
