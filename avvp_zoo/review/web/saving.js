// Sending each edit to `avvp review`. The page shows Saved only after the server has written it.
const RETRY_MILLISECONDS = 2000, MAX_CONNECTION_ATTEMPTS = 4;
const createRandomId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");
const sleep = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));
const editor = createRandomId();
let revision = data.review?.revision ?? 0, pendingEdit = null, savePromise = null, saveError = null, hasEdits = false;

// Returns null on success, and otherwise the error's HTTP `status` (0 without a response) and `message`.
async function sendPendingEdit() {
  const edit = pendingEdit, body = JSON.stringify({...edit, revision, editor});
  try {
    const response = await fetch(`${data.index}review?name=${encodeURIComponent(data.name)}`, {method: "PUT", body});
    if (response.status === 403) return {status: 403, message: "The server was restarted, and has a new URL."};
    if (!response.ok) return {status: response.status, message: await response.text()};
    ({revision} = await response.json());
  } catch {
    return {status: 0, message: "The server does not respond. After a restart, it has a new URL."};
  }
  if (pendingEdit === edit) pendingEdit = null;
  return null;
}

function createDownloadUrl() {
  const {events, reviewed, ...edit} = pendingEdit;
  const eventRows = events.map(event => [event.label, event.modality, event.onset, event.offset, event.confidence]);
  const text = formatReviewTable([{name: data.name, events: eventRows, reviewed, edit}]);
  return `data:text/tab-separated-values,${encodeURIComponent(text)}`;
}

function drawSaveState() {
  const label = saveError ? "Not saved" : hasDraft() ? "Not applied" : pendingEdit ? "Saving…" : hasEdits ? "Saved" : "";
  $("#saved").textContent = label;
  $("#unsaved").hidden = !saveError;
  if (!saveError) return;
  $("#save-error").textContent = `${saveError.message} ${saveError.willRetry ? "Trying again." : ""}`;
  $("#retry").hidden = saveError.willRetry || saveError.status === 409;
  $("#unsaved a").href = createDownloadUrl();
}

// A server error such as a full disk may be temporary. A rejected request is final, and a stopped server soon is.
async function sendPendingEdits() {
  let connectionAttempts = 0;
  while (pendingEdit) {
    const error = await sendPendingEdit();
    connectionAttempts = error?.status === 0 ? connectionAttempts + 1 : 0;
    saveError = error && {...error, willRetry: error.status ? error.status >= 500 : connectionAttempts < MAX_CONNECTION_ATTEMPTS};
    drawSaveState();
    if (!saveError) continue;
    if (!saveError.willRetry) return;
    await sleep(RETRY_MILLISECONDS);
  }
}

// Starts sending unless that is in progress, and returns a promise for its end.
function flushEdits() {
  savePromise ??= sendPendingEdits().finally(() => { savePromise = null; });
  return savePromise;
}

function saveEdit(edit) {
  pendingEdit = {...edit, id: createRandomId()};
  hasEdits = true;
  flushEdits();
}

addEventListener("beforeunload", unloadEvent => (pendingEdit || hasDraft()) && unloadEvent.preventDefault());
