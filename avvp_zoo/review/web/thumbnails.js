// The browser draws a frame of each video as its row comes into view, two videos at a time.
const pendingCanvases = new Set();
let loadingCount = 0;

function drawNextThumbnail() {
  const [canvas] = pendingCanvases;
  if (!canvas || loadingCount >= 2) return;
  pendingCanvases.delete(canvas);
  thumbnailObserver.unobserve(canvas);
  loadingCount += 1;
  const video = createElement("video", {muted: true, preload: "metadata", src: canvas.source});
  const drawFrame = () => {
    const context = canvas.getContext("2d");
    const scale = Math.max(canvas.width / video.videoWidth, canvas.height / video.videoHeight);
    const width = video.videoWidth * scale, height = video.videoHeight * scale;
    Object.assign(context, {font: "48px system-ui", textAlign: "center", fillStyle: "#888"});
    if (video.videoWidth) context.drawImage(video, (canvas.width - width) / 2, (canvas.height - height) / 2, width, height);
    else if (!video.error) context.fillText("♪", canvas.width / 2, 70);
    video.onerror = video.onseeked = null;
    video.removeAttribute("src");
    video.load();
    canvas.dataset.drawn = "";
    loadingCount -= 1;
    drawNextThumbnail();
  };
  video.onloadedmetadata = () => { video.currentTime = canvas.seconds / 2; };
  video.onerror = video.onseeked = drawFrame;
}

const thumbnailObserver = new IntersectionObserver(entries => {
  for (const {target, isIntersecting} of entries) {
    if (isIntersecting) pendingCanvases.add(target);
    else pendingCanvases.delete(target);
    drawNextThumbnail();
  }
});

function createThumbnail({source, seconds}) {
  const canvas = createElement("canvas", {width: 192, height: 108, source, seconds});
  thumbnailObserver.observe(canvas);
  return canvas;
}
