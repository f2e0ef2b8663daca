// Builds elements from text, never from markup, and updates them in place.
"use strict";

/** h("a.quiet", {href}, "text", child, [children]). Null, undefined and false are left out. */
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) setAttribute(element, name, plain(value));
  }
  for (const child of rest.flat(Infinity).filter(isPresent)) {
    element.append(child instanceof Node ? child : plain(child));
  }
  return element;
}

function isPresent(value) {
  return value != null && value !== false;
}

/** Spells out control codes and bidi overrides, with which one name could pass for another. */
function plain(value) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return String(value).replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, escape);
}

function setAttribute(element, name, value) {
  if (name === "style")
    element.style.cssText = value; // the policy forbids the attribute itself
  else element.setAttribute(name, value);
}

/** Gives `parent` these children, reusing its own, so that focus, selected text and scrolling survive a refresh. */
function morph(parent, children) {
  const wanted = children.flat(Infinity).filter(isPresent);
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  let old = parent.firstChild;
  for (const fresh of wanted) {
    if (old?.nodeName === fresh.nodeName && keyOf(old) === keyOf(fresh)) {
      update(old, fresh);
      old = old.nextSibling;
    } else {
      const moved = keyOf(fresh) && [...parent.childNodes].find((each) => keyOf(each) === keyOf(fresh));
      if (moved) update(moved, fresh);
      parent.insertBefore(moved || fresh, old);
    }
  }
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
}

function keyOf(node) {
  return node.dataset?.key;
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (!old.isEqualNode(fresh)) {
    for (const { name } of [...old.attributes]) {
      if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) setAttribute(old, name, value);
    }
    if (!("drawn" in old.dataset)) morph(old, [...fresh.childNodes]); // a chart fills its own element
  }
}

function section(key, title, hint, ...content) {
  return h(
    "section",
    { "data-key": key, id: key },
    h("div.heading", h("h2", title), hint && h("p.quiet", hint)),
    content,
  );
}

/** A list of [term, description], less those with no description. */
function facts(pairs) {
  const known = pairs.filter(([, description]) => isPresent(description) && description !== "");
  return h(
    "dl.facts",
    known.map(([term, description]) => [h("dt", term), h("dd", description)]),
  );
}
