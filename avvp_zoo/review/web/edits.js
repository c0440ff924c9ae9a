// The editable state of one video's events. Times are seconds, and edits snap to the segments that were predicted.
// An event that keys move is saved unmerged until it is deselected, so it can move past its neighbours.
const SEGMENT_SECONDS = data.segmentSeconds;
// Removes floating-point error, so that times on the same segment boundary compare equal.
const roundTime = time => Number(time.toFixed(9));
const END_TIME = roundTime(data.segments * SEGMENT_SECONDS), LAST_ONSET = roundTime(END_TIME - SEGMENT_SECONDS);
// Times are displayed in milliseconds, so one that is this close to a boundary lies on it.
const SNAP_TOLERANCE = 0.0005;
const snapTime = (time, round = Math.round) => roundTime(round(time / SEGMENT_SECONDS) * SEGMENT_SECONDS);
const snapDown = time => snapTime(time + SNAP_TOLERANCE, Math.floor);
const snapUp = time => snapTime(time - SNAP_TOLERANCE, Math.ceil);
const roundSpan = (onset, offset) => ({onset: roundTime(onset), offset: roundTime(offset)});
const MODALITIES = [...new Set([...data.modalities, ...(data.review?.modalities ?? [])])];
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const getRowKey = event => `${event.modality}:${event.label}`;
const isSameRow = (a, b) => getRowKey(a) === getRowKey(b);
const sortEvents = events => events.toSorted((a, b) => a.onset - b.onset || b.offset - a.offset);
const parseEvent = ([label, modality, onset, offset, confidence]) => ({
  label, modality, confidence,
  ...roundSpan(onset, offset < data.seconds ? offset : Math.max(END_TIME, snapUp(onset + 0.001))),
});
const predictedEvents = data.predicted.map(parseEvent), loadedEvents = data.events.map(parseEvent);

// `selected` lists one of `events`, or the linked audio and visual events of an audio-visual event.
let state = {
  events: loadedEvents,
  selected: [],
  reviewed: data.state === "reviewed",
  prediction: data.review?.prediction ?? data.prediction,
};
const undoStack = [], redoStack = [];

// Merges overlapping or adjacent events in the rows of `editedEvents`. Other events keep their object identity.
function mergeEvents(events, editedEvents) {
  const mergedEvents = [], lastIndexByRow = new Map(), editedRows = new Set(editedEvents.map(getRowKey));
  for (const event of sortEvents(events)) {
    const row = getRowKey(event), previous = mergedEvents[lastIndexByRow.get(row)];
    if (editedRows.has(row) && previous && event.onset <= previous.offset) {
      const offset = Math.max(previous.offset, event.offset);
      mergedEvents[lastIndexByRow.get(row)] = {...previous, offset, confidence: null};
    } else {
      lastIndexByRow.set(row, mergedEvents.push(event) - 1);
    }
  }
  return mergedEvents;
}

// Returns `event`, or the one of `events` that it was merged into.
function findMergedEvent(event, events) {
  const containsEvent = other => isSameRow(other, event) && other.onset <= event.onset && event.offset <= other.offset;
  return events.includes(event) ? event : events.find(containsEvent);
}

// Returns the state changes that merge the `selected` events into their neighbours.
function getMergeChanges({events, selected}) {
  const editedEvents = selected.filter(event => !loadedEvents.includes(event));
  const mergedEvents = mergeEvents(events, editedEvents);
  if (mergedEvents.length === events.length) return {events, selected};
  return {events: mergedEvents, selected: getLinkedEvents(findMergedEvent(selected[0], mergedEvents), mergedEvents)};
}

function mergeSelection() {
  const changes = getMergeChanges(state);
  if (changes.events !== state.events) commitChanges(changes);
}

function saveState() {
  const getDisplayed = key => [...new Set([...data[key], ...(data.review?.[key] ?? [])])];
  const {events, reviewed, prediction} = state;
  const classes = getDisplayed("classes"), modalities = getDisplayed("modalities");
  saveEdit({events: sortEvents(events), reviewed, prediction, classes, modalities, unconfirmed: data.unconfirmed});
}

function commitChanges(changes) {
  if (!data.served) return;
  undoStack.push(state);
  redoStack.length = 0;
  state = {...state, ...changes};
  setStatus("");
  saveState();
  drawPage();
}

function restoreState(sourceStack, targetStack) {
  if (!sourceStack.length) return;
  targetStack.push(state);
  state = sourceStack.pop();
  dirtyFields.clear();
  setStatus("");
  saveState();
  drawPage();
}

function getSelectedEvent() {
  const [first, second] = state.selected;
  return second ? {...first, modality: AUDIO_VISUAL} : first;
}

function getLinkedEvents(event, events = state.events) {
  const isCounterpart = other => other !== event && other.confidence === null && other.modality !== event.modality
    && ["label", "onset", "offset"].every(key => other[key] === event[key]);
  return event.confidence === null ? [event, ...events.filter(isCounterpart).slice(0, 1)] : [event];
}

// Selects `event`, or clears the selection if it is null. `unlinked` excludes its counterpart in the other modality.
function selectEvent(event, unlinked = false) {
  if (event && state.selected.includes(event) && !unlinked) return;
  mergeSelection();
  const mergedEvent = event && findMergedEvent(event, state.events);
  state = {...state, selected: !mergedEvent ? [] : unlinked ? [mergedEvent] : getLinkedEvents(mergedEvent)};
  dirtyFields.clear();
  drawPage();
}

function splitByModality({label, modality, onset, offset}) {
  return (modality === AUDIO_VISUAL ? ["audio", "visual"] : [modality]).map(
    singleModality => ({label, modality: singleModality, onset, offset, confidence: null}),
  );
}

// The new event is not selected, so that the form adds the next one and does not replace this one.
function addEvent(event) {
  const addedEvents = splitByModality(event);
  commitChanges({events: mergeEvents([...state.events, ...addedEvents], addedEvents), selected: []});
}

const getUnselectedEvents = () => state.events.filter(event => !state.selected.includes(event));

function updateSelectedEvent(changes, {merge = false} = {}) {
  const current = getSelectedEvent();
  if (!current || Object.keys(changes).every(key => changes[key] === current[key])) return;
  const selected = splitByModality({...current, ...changes}), events = [...getUnselectedEvents(), ...selected];
  commitChanges(merge ? getMergeChanges({events, selected}) : {events, selected});
}

function deleteSelectedEvent() {
  if (!state.selected.length) return;
  dirtyFields.clear();
  commitChanges({events: getUnselectedEvents(), selected: []});
}

// Returns the span of `event` after moving its `handle` (start, end or body) by `delta` seconds.
function shiftSpan(event, handle, delta) {
  const {onset, offset} = event;
  if (handle === "start") return roundSpan(clamp(onset + delta, 0, Math.max(offset - SEGMENT_SECONDS, onset)), offset);
  if (handle === "end") return roundSpan(onset, clamp(offset + delta, Math.min(onset + SEGMENT_SECONDS, offset), END_TIME));
  const shift = clamp(delta, -onset, END_TIME - offset);
  return roundSpan(onset + shift, offset + shift);
}
