// Brings a part of the page up to date in place. Whatever has not changed is left alone, so a
// selection, a scrolled table and a screen reader's place all outlast a refresh.

// Names an element, so that it is matched with its earlier self wherever it has moved to.
function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

function refill(parent, ...wanted) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const unmatched = new Map();
  for (const node of parent.childNodes) {
    unmatched.set(identity(node), [...(unmatched.get(identity(node)) ?? []), node]);
  }
  const nodes = wanted.map((fresh) => {
    const shown = unmatched.get(identity(fresh))?.shift();
    return shown ? update(shown, fresh) : fresh;
  });
  for (const node of [...unmatched.values()].flat()) node.remove();
  nodes.forEach((node, index) => {
    const there = parent.childNodes[index] ?? null;
    if (node !== there) parent.insertBefore(node, there);
  });
}

function update(shown, fresh) {
  if (shown.nodeType === Node.TEXT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return shown;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    // The page's policy forbids setting a style as an attribute.
    else if (name === "style") shown.style.cssText = value;
    else shown.setAttribute(name, value);
  }
  refill(shown, ...fresh.childNodes);
  return shown;
}
