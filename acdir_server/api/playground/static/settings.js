// The settings form. It offers what the server has now, and keeps the user's choices where they are still offered.

const form = document.getElementById("settings");
const fields = form.elements;
const MEANINGS = {
  remask_method: {
    count_set: "The critic masks doubtful tokens again.",
    low_confidence: "Masks tokens again that the actor now finds unlikely.",
    random: "Masks random tokens again, as a control.",
    actor_only: "One run, without remasking.",
  },
  unmask_policy: {
    confidence: "The likeliest tokens first.",
    threshold: "Every token that is likely enough, at once.",
    entropy: "The positions with the least entropy first.",
    margin: "The tokens furthest ahead of their runner-up first.",
    sequential: "From left to right.",
    entropy_bounded: "As many as fit within a bound on their entropy.",
    random: "In random order.",
  },
  llada_fast_mode: {
    full_window: "The official sampler.",
    block_cache: "Reuses what precedes the block. Faster, and approximate.",
    dual_cache: "Reuses all but the block. Fastest, and approximate.",
    truncate_future: "Hides the later blocks. Approximate.",
  },
};
let server = null;

export function offer(about) {
  const { defaults } = (server = about);
  const hasCritic = about.remask_methods.includes("count_set");
  const methods = [...about.remask_methods.filter((method) => method !== "actor_only"), "actor_only"];
  fill(fields.remask_method, methods, defaults.remask_method === "actor_only" && hasCritic ? "count_set" : defaults.remask_method);
  fill(fields.unmask_policy, about.unmask_policies, defaults.unmask_policy);
  fill(fields.llada_fast_mode, about.fast_modes, defaults.llada_fast_mode);
  explain();
}

// Shows in each empty field the value that the server would use. With `null`, it shows none.
export function showDefaults(planned) {
  for (const field of form.querySelectorAll("input:not([name=seed], [type=checkbox])")) {
    const whenUnset = { count_logit_bias: "0,0,0", edit_threshold: "off" }[field.name] ?? "";
    field.placeholder = planned && !field.disabled ? String(planned[field.name] ?? "") || whenUnset : "";
  }
}

// The request fields that the form sets. The method is always among them.
export function read() {
  const valueOf = (field) => ({ number: field.valueAsNumber, checkbox: true })[field.type] ?? field.value;
  const given = [...fields].filter(isChanged).map((field) => [field.name, valueOf(field)]);
  return { remask_method: fields.remask_method.value, ...Object.fromEntries(given) };
}

export function areDefaults() {
  return ![...fields].some(isChanged);
}

function isChanged(field) {
  if (field.disabled) return false;
  return field.type === "checkbox" ? field.checked : field.value.trim() !== (field.dataset.default ?? "");
}

function fill(select, values, usual) {
  if (select.dataset.default === usual && String([...select.options].map((each) => each.value)) === String(values)) return;
  const chosen = select.value !== select.dataset.default && values.includes(select.value) ? select.value : usual;
  const label = (value) => (value === "actor_only" ? "nothing" : value);
  select.replaceChildren(...values.map((value) => new Option(label(value), value)));
  [select.value, select.dataset.default] = [chosen, usual];
}

// Disables each field that would have no effect, and says why under it.
function explain() {
  if (!server) return;
  const [method, policy] = [fields.remask_method.value, fields.unmask_policy.value];
  const needsCritic = method !== "count_set" && "Only the critic uses this.";
  const unused = {
    block_steps: server.policies_without_steps.includes(policy) && `The ${policy} order takes as many steps as it needs.`,
    confidence_threshold: policy !== "threshold" && "Only the threshold order uses this.",
    entropy_bound: policy !== "entropy_bounded" && "Only the entropy_bounded order uses this.",
    count_logit_bias: needsCritic,
    max_tries: method === "actor_only" && "The actor alone has one try.",
    trace_scores: method === "actor_only" && "Only a remask method gives scores.",
    ...server.unavailable,
  };
  const hints = {
    trace_scores: { count_set: "Marks the tokens that the critic doubts.", low_confidence: "Marks the tokens that the actor finds unlikely." }[method],
  };
  for (const field of fields) {
    const meaning = field.name in MEANINGS ? (MEANINGS[field.name][field.value] ?? "A plug-in.") : (hints[field.name] ?? field.dataset.hint);
    field.disabled = Boolean(unused[field.name]);
    field.parentElement.querySelector("small").textContent = unused[field.name] || meaning;
  }
}

form.addEventListener("input", explain);
// The browser cannot point at a bad value in a closed section.
form.addEventListener("invalid", () => (form.parentElement.open = true), true);
