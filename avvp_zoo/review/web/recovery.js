// Release 0.2.0 stored corrections in localStorage. A page that is opened as a file offers them as a table.
function readLocalReview(id) {
  try {
    return JSON.parse(localStorage.getItem(`avvp:${id}`));
  } catch {
    return null;
  }
}

function offerRecovery(videos) {
  const reviews = videos.map(({id, name}) => ({...readLocalReview(id), name})).filter(review => review.events);
  if (!reviews.length) return;
  const href = URL.createObjectURL(new Blob([formatReviewTable(reviews)], {type: "text/tab-separated-values"}));
  $("#recovery").hidden = false;
  $("#recovery").append(
    "This browser holds corrections from an earlier release. ",
    createElement("a", {href, download: "recovered.tsv"}, "Download them"), ", and then run ",
    createElement("code", {}, "avvp review --load recovered.tsv"), " on this directory.",
  );
}
