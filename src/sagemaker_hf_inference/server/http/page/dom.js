// Making elements. Whatever comes from the server or the user reaches the page only as a text node, never as markup.

export const MAX_SHOWN = 50000; // characters; a browser is slow to lay out much more

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const paragraph = (text, className = "text") => element("p", { className }, text);
export const note = (text) => paragraph(text, "remark");
export const shortened = (text, limit = MAX_SHOWN) => (text.length > limit ? `${text.slice(0, limit)}…` : text);

/** Points a link at a blob, and frees the one before. */
export function linkTo(link, blob) {
  URL.revokeObjectURL(link.href);
  link.href = URL.createObjectURL(blob);
}

/** Makes a change, and keeps the end of `box` in view unless its reader has scrolled up. */
export function following(box, change) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}
