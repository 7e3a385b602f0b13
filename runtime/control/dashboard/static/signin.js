// Gets a token that works: from the address's fragment, from earlier in this tab, or from the operator.

import { hasToken, useToken } from "./api.js";
import { byId, render } from "./dom.js";

export async function signIn() {
  addEventListener("hashchange", () => /[#&]token=/.test(location.hash) && location.reload());
  const offered = takeFromAddress();
  if (offered ? await attempt(offered) : hasToken()) return;
  const form = byId("sign-in");
  form.hidden = false;
  byId("token").focus();
  await new Promise((resolve) => {
    form.onsubmit = async (event) => {
      event.preventDefault();
      if (await attempt(byId("token").value)) resolve();
    };
  });
  form.remove();
}

/** A fragment is never sent to a server. It leaves the address bar at once, so that no copied link holds it. */
function takeFromAddress() {
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  const rest = location.hash.slice(1).split("&").filter((part) => part && !new URLSearchParams(part).has("token"));
  if (token !== null) history.replaceState(null, "", location.pathname + (rest.length ? `#${rest.join("&")}` : ""));
  return token;
}

async function attempt(token) {
  try {
    await useToken(token.trim());
    return true;
  } catch (error) {
    render(byId("sign-in-error"), error.kind === "unauthorized" ? "That is not the token." : error.message);
    return false;
  }
}
