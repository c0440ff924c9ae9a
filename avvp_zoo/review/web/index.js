// The filter is stored in the URL fragment and passed to the video pages, so that Next applies it.
const STATE_LABELS = {
  "new": "", "edited": "✎ Edited", "incomplete": "More to check", "reviewed": "✓ Reviewed", "damaged": "Damaged review file",
};
// For each option of the modality filter, the results of `groupModalitiesByClass` that it accepts.
const FILTER_MODALITIES = {
  "audio-only": ["audio"],
  "visual-only": ["visual"],
  [AUDIO_VISUAL]: [AUDIO_VISUAL],
  "audio": ["audio", AUDIO_VISUAL],
  "visual": ["visual", AUDIO_VISUAL],
};
const form = $("form"), fields = form.elements;

function groupModalitiesByClass(events) {
  const modalities = new Map();
  for (const [label, modality] of events) {
    modalities.set(label, (modalities.get(label) ?? modality) === modality ? modality : AUDIO_VISUAL);
  }
  return modalities;
}

function createRow(video) {
  const chips = [...groupModalitiesByClass(video.labels)].map(
    ([label, modality]) => createElement("bdi", {className: `chip ${modality}`, title: MODALITY_LABELS[modality]}, label),
  );
  return createElement(
    "tr", {className: video.state},
    createElement("td", {className: "wide"}, createThumbnail(video)),
    createElement(
      "td", {className: "name"}, createElement("a", {}, video.name), createElement("div", {className: "note"}, video.file),
    ),
    createElement("td", {}, ...(chips.length ? chips : ["No events"])),
    createElement("td", {className: "state"}, STATE_LABELS[video.state]),
    createElement("td", {className: "number wide"}, formatTime(Math.floor(video.seconds))),
    createElement("td", {className: "number"}, video.certainty.toFixed(2)),
  );
}

// One class must satisfy all of the filters, so that "dog" and "Seen only" finds the dogs that are not heard.
function matchesFilter(video) {
  if (fields.hide.checked && video.state === "reviewed") return false;
  const label = fields.label.value, modalities = FILTER_MODALITIES[fields.modality.value];
  const query = normalizeName(fields.search.value), matchesQuery = text => normalizeName(text).includes(query);
  const matchesFile = [video.name, video.file].some(matchesQuery);
  if (matchesFile && !label && !modalities) return true;
  return [...groupModalitiesByClass(video.labels)].some(([className, modality]) =>
    (!label || className === label) && (!modalities || modalities.includes(modality)) && (matchesFile || matchesQuery(className)));
}

const getFilterParams = () => new URLSearchParams([...new FormData(form)].filter(([, value]) => value));

function applyFilter() {
  const filter = getFilterParams();
  for (const video of data.videos) {
    video.row.hidden = !matchesFilter(video);
    video.row.querySelector("a").href = `${video.page}#${filter}`;
  }
  const visibleCount = data.videos.filter(video => !video.row.hidden).length;
  const reviewedCount = data.videos.filter(video => video.state === "reviewed").length;
  $("#count").textContent = `${visibleCount} of ${data.videos.length} shown, ${reviewedCount} reviewed.`;
  history.replaceState(null, "", `#${filter}`);
}

function showIndex() {
  const hashParams = new URLSearchParams(location.hash.slice(1));
  const classes = new Set(data.videos.flatMap(video => video.labels.map(event => event[0])));
  if (hashParams.has("label")) classes.add(hashParams.get("label"));
  fields.label.append(...[...classes].sort().map(value => createElement("option", {value}, value)));
  for (const name of ["search", "label", "modality"]) fields[name].value = hashParams.get(name) ?? "";
  fields.hide.checked = hashParams.has("hide");

  const previousIndex = data.videos.findIndex(video => video.name === hashParams.get("after"));
  if (previousIndex >= 0) {
    const otherVideos = [...data.videos.slice(previousIndex + 1), ...data.videos.slice(0, previousIndex)];
    const next = otherVideos.find(video => matchesFilter(video) && (!data.served || video.state !== "reviewed"));
    if (next) return location.replace(`${next.page}#${getFilterParams()}`);
    $("#finished").hidden = !data.served;
  }
  for (const video of data.videos) video.row = $("tbody").appendChild(createRow(video));
  applyFilter();
}

form.oninput = form.onchange = applyFilter;
form.onsubmit = submitEvent => submitEvent.preventDefault();
fields.modality.hidden = $("#legend").hidden = data.modalities.length === 1;
$("#table").hidden = !data.served;
addEventListener("pageshow", ({persisted}) => persisted && location.reload());
offerRecovery(data.videos);
showIndex();
