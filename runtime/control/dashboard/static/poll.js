// Polling that keeps out of the runtime's way: slower when answers are slow or fail, and not at all in a hidden tab.

const SHORTEST_MS = 1000;
const LONGEST_MS = 30_000;
const REST_PER_WORK = 9; // so that we keep the runtime busy for about a tenth of the time at most

export function pause(tookMs, failures) {
  return Math.min(LONGEST_MS, Math.max(SHORTEST_MS * 2 ** failures, tookMs * REST_PER_WORK));
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export async function whenVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/** Calls `refresh` for ever, one call at a time. Returns a function that brings the next call forward. */
export function poll(refresh, onFailure) {
  let hurry;
  (async () => {
    for (let failures = 0, tookBefore = 0; ; ) {
      await whenVisible();
      const hurried = new Promise((resolve) => (hurry = resolve));
      const began = performance.now();
      try {
        await refresh();
        failures = 0;
      } catch (error) {
        failures += 1;
        onFailure(error);
      }
      const took = performance.now() - began;
      await Promise.race([hurried, sleep(pause(Math.min(took, tookBefore), failures))]); // one slow answer is no trend
      tookBefore = took;
    }
  })();
  return () => hurry?.();
}
