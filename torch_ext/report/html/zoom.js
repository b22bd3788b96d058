// The stretch of time that a frame shows, and the gestures that change it.

const LEAST_SPAN_NS = 20;
const DRAG_PIXELS = 5; // a pointer that moves less has tapped

function zoomable(frame, length, draw, tap) {
  const pointers = new Map();
  let dragged = false;
  const place = (clientX) => (clientX - frame.getBoundingClientRect().left) / frame.clientWidth;
  const view = {
    first: 0,
    span: length,
    at: (clientX) => view.first + place(clientX) * view.span,
    show(first, span) {
      view.span = Math.min(length, Math.max(span, LEAST_SPAN_NS));
      view.first = Math.max(0, Math.min(first, length - view.span));
      draw();
    },
    // The moment `still` stays where it is on the screen.
    zoom(factor, still) {
      const span = Math.max(view.span / factor, LEAST_SPAN_NS);
      view.show(still - ((still - view.first) * span) / view.span, span);
    },
    pan: (pixels) => view.show(view.first + (pixels * view.span) / frame.clientWidth, view.span),
  };

  function pointerdown(event) {
    if (event.button) return;
    pointers.set(event.pointerId, event.clientX);
    dragged = pointers.size > 1;
    frame.setPointerCapture(event.pointerId); // a drag goes on outside the frame
  }

  function pointermove({ pointerId, clientX }) {
    const before = pointers.get(pointerId);
    if (before === undefined || !(dragged ||= Math.abs(clientX - before) > DRAG_PIXELS)) return;
    const other = [...pointers].find(([id]) => id !== pointerId)?.[1];
    pointers.set(pointerId, clientX);
    if (other === undefined) view.pan(before - clientX);
    else view.zoom(Math.max(Math.abs(clientX - other), 20) / Math.max(Math.abs(before - other), 20), view.at(other));
  }

  function pointerup(event) {
    if (pointers.delete(event.pointerId) && !dragged) tap(event);
  }

  // A plain wheel scrolls the page. A pinch on a trackpad arrives as the wheel with Ctrl.
  function wheel(event) {
    if (event.ctrlKey || event.metaKey) view.zoom(Math.exp(-Math.max(-50, Math.min(event.deltaY, 50)) / 100), view.at(event.clientX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) view.pan(event.deltaX);
    else return;
    event.preventDefault();
  }

  fill(frame, { pointerdown, pointermove, pointerup, wheel, pointercancel: (event) => pointers.delete(event.pointerId) }, []);
  return view;
}
