// Pointer, keyboard and button handlers.
const EDGE_PIXELS = 10, CLICK_PIXELS = 4;
let drag = null, animationFrame = 0;

function followPlayhead() {
  if (!drag && !video.error) bringIntoView(video.currentTime);
  if (!form.contains(document.activeElement)) fillTimeFields();
  drawPlayhead();
  cancelAnimationFrame(animationFrame);
  if (!video.paused) animationFrame = requestAnimationFrame(followPlayhead);
}

function seekTo(time) {
  bringIntoView(time);
  video.currentTime = time;
  drawPlayhead();
  fillTimeFields();
}

function getPointerTime(pointer, rect) {
  return clamp(view.start + view.span * (pointer.clientX - rect.left) / rect.width, 0, END_TIME);
}

function getDragHandle(pointer, bar) {
  const rect = bar.getBoundingClientRect(), edge = Math.min(EDGE_PIXELS, rect.width * 0.3);
  return pointer.clientX < rect.left + edge ? "start" : pointer.clientX > rect.right - edge ? "end" : "body";
}

main.addEventListener("pointerdown", pointer => {
  const track = pointer.target.closest(".track"), bar = pointer.target.closest("button.event");
  if (!track || pointer.button) return;
  const rect = track.getBoundingClientRect();
  const handle = bar && getDragHandle(pointer, bar);
  drag = {track, rect, bar, handle, x: pointer.clientX, time: getPointerTime(pointer, rect)};
  main.setPointerCapture(pointer.pointerId);
});

main.addEventListener("pointermove", pointer => {
  const editable = data.served && drag?.track.row && drag.track.row.modality !== AUDIO_VISUAL;
  if (!editable || (!drag.span && Math.abs(pointer.clientX - drag.x) < CLICK_PIXELS)) return;
  const time = getPointerTime(pointer, drag.rect);
  if (drag.handle) {
    drag.span = shiftSpan(drag.bar.event, drag.handle, snapTime(time - drag.time));
  } else {
    const onset = Math.min(snapTime(Math.min(time, drag.time)), LAST_ONSET);
    drag.span = roundSpan(onset, Math.max(onset + SEGMENT_SECONDS, snapTime(Math.max(time, drag.time))));
    drag.bar ??= drag.track.appendChild(createElement("span", {className: "event"}));
  }
  positionBar(drag.bar, drag.span);
});

main.addEventListener("pointerup", ({altKey}) => {
  if (!drag) return;
  const {track, bar, handle, span, time} = drag;
  const wasSelected = state.selected.includes(bar?.event);
  drag = null;
  if (handle || getSelectedEvent()) {
    if (!applyDraft()) return;
    // Applying a draft replaces the selected event's object.
    selectEvent(wasSelected && !state.selected.includes(bar.event) ? state.selected[0] : bar?.event, altKey);
  }
  if (!span) {
    seekTo(handle ? Math.max(bar.event.onset, view.start) : time);
  } else if (handle) {
    const delta = handle === "end" ? span.offset - bar.event.offset : span.onset - bar.event.onset;
    updateSelectedEvent(shiftSpan(getSelectedEvent(), handle, delta), {merge: true});
  } else {
    addEvent({...track.row, ...span});
  }
  drawPage();
  focusSelection();
});

function cancelDrag() {
  drag = null;
  drawPage();
}

main.addEventListener("pointercancel", cancelDrag);
main.addEventListener("focusin", ({target}) => {
  if (!target.event || drag || isFocusing || state.selected.includes(target.event)) return;
  if (!applyDraft()) return;
  selectEvent(target.event);
  focusSelection();
});
main.addEventListener("change", ({target}) => {
  if (!target.matches(".row-picker")) return;
  userAddedRows.push({label: target.value, modality: target.dataset.modality});
  target.blur();
  drawPage();
});
// Enter on an event, as a screen reader sends it too.
main.addEventListener("click", ({target, detail}) => !detail && target.event && seekTo(target.event.onset));

$("#overview").onpointerdown = $("#overview").onpointermove = pointer => {
  if (!pointer.buttons) return;
  const time = clamp(END_TIME * pointer.offsetX / pointer.target.clientWidth, 0, END_TIME);
  setView(time - view.span / 2);
  seekTo(time);
};

function startNewEvent() {
  selectEvent(null);
  fields.label.focus();
}

function selectAdjacentEvent(delta) {
  mergeSelection();
  const candidates = sortEvents(state.events).filter(event => event.modality === "audio" || getLinkedEvents(event).length === 1);
  if (!candidates.length) return;
  const isSelected = event => getLinkedEvents(event).some(linked => state.selected.includes(linked));
  const index = state.selected.length
    ? candidates.findIndex(isSelected) + delta
    : Math.max(0, candidates.findIndex(event => event.offset > video.currentTime));
  selectEvent(candidates.at(index % candidates.length));
  seekTo(getSelectedEvent().onset);
  focusSelection();
}

function zoomView(factor) {
  const centre = clamp(video.currentTime, view.start, view.start + view.span);
  setView(centre - (centre - view.start) * factor, view.span * factor);
}

async function goToIndex(next) {
  mergeSelection();
  await Promise.race([flushEdits(), sleep(RETRY_MILLISECONDS)]);
  if (pendingEdit) return setStatus("This page stays open until your edit is saved.");
  const filter = new URLSearchParams(location.hash.slice(1));
  if (next) filter.set("after", data.name);
  location.href = `${data.index}#${filter}`;
}

function toggleReviewed() {
  mergeSelection();
  commitChanges({reviewed: !state.reviewed, prediction: data.prediction});
}

function resetToPrediction() {
  if (!confirm("Discard your edits to this video, and go back to the model's prediction?")) return;
  dirtyFields.clear();
  commitChanges({events: predictedEvents, selected: [], reviewed: false, prediction: data.prediction});
}

const withDraftApplied = action => key => applyDraft() && action(key);

// Returns a key's action that changes the selected event. An off-screen event is only scrolled into view.
const createSelectionAction = action => key => {
  if (!getSelectedEvent() || !applyDraft()) return;
  if (!isInView(getSelectedEvent())) return seekTo(getSelectedEvent().onset);
  action(getSelectedEvent(), key);
  if (getSelectedEvent() && !isInView(getSelectedEvent())) seekTo(getSelectedEvent().onset);
};
const createShiftAction = (handle, segmentCount) =>
  createSelectionAction(event => updateSelectedEvent(shiftSpan(event, handle, segmentCount * SEGMENT_SECONDS)));

function handleArrowKey(segmentCount, key) {
  if (getSelectedEvent() && data.served) createShiftAction(key.shiftKey ? "end" : "body", segmentCount)();
  else seekTo(clamp(video.currentTime + segmentCount * SEGMENT_SECONDS, 0, END_TIME));
}

// If the playhead is past the event's other boundary, the event moves and keeps its duration.
function setOnsetToPlayhead() {
  const onset = Math.min(snapDown(video.currentTime), LAST_ONSET);
  if (!getSelectedEvent() || !applyDraft()) return;
  const event = getSelectedEvent();
  const offset = onset < event.offset ? event.offset : Math.min(onset + event.offset - event.onset, END_TIME);
  updateSelectedEvent(roundSpan(onset, offset));
}

function setOffsetToPlayhead() {
  const offset = clamp(snapUp(video.currentTime), roundTime(SEGMENT_SECONDS), END_TIME);
  if (!getSelectedEvent() || !applyDraft()) return;
  const event = getSelectedEvent();
  const onset = offset > event.onset ? event.onset : Math.max(offset - event.offset + event.onset, 0);
  updateSelectedEvent(roundSpan(onset, offset));
}

function cancelInteraction() {
  const shouldDeselect = !drag && !dirtyFields.size && !form.contains(document.activeElement);
  document.activeElement.blur();
  drag = null;
  discardDraft();
  if (shouldDeselect) selectEvent(null);
}

const buttonActions = {
  "new": withDraftApplied(startNewEvent),
  "delete": deleteSelectedEvent,
  "undo": () => hasDraft() ? discardDraft() : restoreState(undoStack, redoStack),
  "redo": () => hasDraft() || restoreState(redoStack, undoStack),
  "reviewed": withDraftApplied(toggleReviewed),
  "reset": resetToPrediction,
  "retry": flushEdits,
  "next": withDraftApplied(() => goToIndex(true)),
  "open-index": withDraftApplied(() => goToIndex(false)),
  "show-prediction": drawPage,
  "zoom-in": () => zoomView(0.5),
  "zoom-out": () => zoomView(2),
};
const keyActions = {
  "j": withDraftApplied(() => selectAdjacentEvent(1)),
  "k": withDraftApplied(() => selectAdjacentEvent(-1)),
  "arrowleft": key => handleArrowKey(-1, key),
  "arrowright": key => handleArrowKey(1, key),
  ",": createShiftAction("start", -1),
  ".": createShiftAction("start", 1),
  "[": setOnsetToPlayhead,
  "]": setOffsetToPlayhead,
  "l": () => { fields.label.focus(); fields.label.select(); },
  "m": createSelectionAction(
    ({modality}) => modality === AUDIO_VISUAL || updateSelectedEvent({modality: MODALITIES.find(other => other !== modality) ?? modality}),
  ),
  "a": buttonActions.new,
  "delete": createSelectionAction(deleteSelectedEvent),
  "backspace": createSelectionAction(deleteSelectedEvent),
  " ": () => video.paused ? video.play().catch(() => {}) : video.pause(),
  "+": buttonActions["zoom-in"],
  "=": buttonActions["zoom-in"],
  "-": buttonActions["zoom-out"],
  "r": buttonActions.reviewed,
  "n": () => data.index && buttonActions.next(),
};
const ctrlKeyActions = {"z": key => key.shiftKey ? buttonActions.redo() : buttonActions.undo(), "y": buttonActions.redo};
const SPACE_CONTROLS = "input, select, summary, video, button:not(.event)";

// Returns whether the focused element handles the key itself.
function isNativeKey({target}, name) {
  if (name === " ") return target.matches(SPACE_CONTROLS);
  return target.matches("form input, select") || (target === video && name.startsWith("arrow"));
}

addEventListener("keydown", key => {
  const name = key.key?.toLowerCase();
  if (name === "escape") return cancelInteraction();
  const withCtrl = (key.ctrlKey || key.metaKey) && !key.altKey;
  const action = (withCtrl ? ctrlKeyActions : keyActions)[name];
  if (!action || (!withCtrl && isNativeKey(key, name)) || (key.altKey && name.length > 1)) return;
  key.preventDefault();
  action(key);
});
// A focused event is a button, which would be activated when Space is released.
addEventListener("keyup", key => key.key === " " && !isNativeKey(key, " ") && key.preventDefault());
// A clicked button gives up the focus, so that Space plays the video and does not repeat the click.
addEventListener("click", ({target, detail}) => detail && target.matches("button:not(.event)") && target.blur());
addEventListener("pageshow", ({persisted}) => persisted && location.reload());

function updatePlayerLayout() {
  $("#unplayable").hidden = !video.error;
  video.classList.toggle("audio-only", video.readyState > 0 && !video.videoWidth);
}

function describeUnconfirmedScope() {
  const [classes, modalities] = data.unconfirmed;
  const unchecked = [...classes, ...modalities.map(modality => `what is ${MODALITY_LABELS[modality]}`)];
  $("#unchecked").textContent = `Your review did not cover ${unchecked.join(", ")}. Your events are kept, and the model's `
    + "are added for that. Check them, and then tick Reviewed.";
}

for (const [id, action] of Object.entries(buttonActions)) $(`#${id}`).addEventListener("click", action);
for (const name of ["play", "seeking", "timeupdate"]) video.addEventListener(name, followPlayhead);
for (const name of ["error", "loadedmetadata"]) video.addEventListener(name, updatePlayerLayout);
for (const control of document.querySelectorAll(".editing")) control.hidden = !data.served;
$("h1").textContent = document.title;
$("#next").hidden = $("#open-index").hidden = !data.index;
$("#reviewed").disabled = !data.served;
$("#show-prediction").checked = state.prediction !== data.prediction;
$("#damaged").hidden = !data.reviewError;
$("#damaged").prepend(data.reviewError ?? "");
$("#notes").append(...data.notes.map(note => createElement("p", {className: "note"}, note)));
describeUnconfirmedScope();
offerRecovery([data]);
video.src = data.source;
drawPage();
