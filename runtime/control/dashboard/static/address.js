// The address's fragment holds the chosen run and the list's filters, so a reload, Back and a link all keep them.

export const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function goTo(run, filters) {
  location.hash = fragment({ run, ...filters });
}

/** Typing makes no entries in the browser's history. */
export function keepFilters(filters) {
  const kept = fragment({ run: readAddress().run, ...filters });
  history.replaceState(null, "", location.pathname + (kept && `#${kept}`));
}

const fragment = (parts) => String(new URLSearchParams(Object.entries(parts).filter(([, value]) => value)));
