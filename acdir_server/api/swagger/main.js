// The description needs the API key too, so this page fetches it and then hands both to Swagger UI.

import { OWN_PAGE, call } from "../playground/api.js";

const [unlock, key, error] = ["unlock", "key", "error"].map((id) => document.getElementById(id));
const url = document.querySelector("link[rel=service-desc]").href;

async function show() {
  try {
    const spec = await (await call(url, key.value)).json();
    spec.servers = [{ url: url.replace(/\/openapi\.json$/, "") }];
    const requestInterceptor = (request) => ({ ...request, headers: { ...request.headers, ...OWN_PAGE } });
    const options = { tryItOutEnabled: true, validatorUrl: null, requestInterceptor };
    const ui = SwaggerUIBundle({ spec, dom_id: "#swagger", ...options });
    ui.preauthorizeApiKey("bearer", key.value.trim());
    unlock.hidden = true;
    error.textContent = "";
  } catch (cause) {
    unlock.hidden = cause.status !== 401;
    error.textContent = cause.status === 401 && !key.value ? "" : cause.message;
    key.focus();
  }
}

unlock.onsubmit = (event) => {
  event.preventDefault();
  show();
};
show();
