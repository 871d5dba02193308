// The settings form. It offers what the server has now, and keeps the user's choices where they are still offered.

const form = document.getElementById("settings");
const fields = form.elements;
// The choice of a server whose defaults use the critic's gate or judge, and remask nothing. No method's name has a dash.
export const NO_REMASKING = "no-remasking";
const LABELS = { actor_only: "nothing", [NO_REMASKING]: "gate or judge" };
const MEANINGS = {
  remask_method: {
    [NO_REMASKING]: "The critic gates commits or judges tries, and remasks nothing.",
    count_set: "The critic masks doubtful tokens again.",
    low_confidence: "Masks tokens again that the actor now finds unlikely.",
    random: "Masks random tokens again, as a control.",
    actor_only: "One run, without the critic.",
  },
  unmask_policy: {
    confidence: "The likeliest tokens first.",
    threshold: "Every token that is likely enough, at once.",
    critic: "Every token that the critic's gate trusts enough, at once.",
    entropy: "The positions with the least entropy first.",
    margin: "The tokens furthest ahead of their runner-up first.",
    sequential: "From left to right.",
    entropy_bounded: "As many as fit within a bound on their entropy.",
    random: "In random order.",
  },
  retry: {
    backtrack: "Goes back to the commit that the critic blames, and bans its token.",
    restart: "Samples the answer anew.",
  },
  llada_fast_mode: {
    full_window: "The official sampler.",
    block_cache: "Reuses what precedes the block. Faster, and approximate.",
    dual_cache: "Reuses all but the block. Fastest, and approximate.",
    truncate_future: "Hides the later blocks. Approximate.",
  },
};
// What DiffusionGemma makes of the settings that it shares with other models.
const UNDER_RENOISE = {
  remask_method: "A critic judges the whole answer, and remasks nothing.",
  confidence_threshold: "The mean entropy, in nats, below which a canvas may end.",
  entropy_bound: "A higher bound keeps more tokens a step.",
};
let server = null;

export function offer(about) {
  const { defaults } = (server = about);
  const methods = [...about.remask_methods.filter((method) => method !== "actor_only"), "actor_only"];
  let usual = defaults.remask_method;
  if (usual === "actor_only" && !isActorAlone(defaults)) methods.unshift((usual = NO_REMASKING));
  else if (usual === "actor_only" && methods.includes("count_set")) usual = "count_set";
  fill(fields.remask_method, methods, usual);
  fill(fields.retry, Object.keys(MEANINGS.retry), defaults.retry);
  fill(fields.llada_fast_mode, about.fast_modes, defaults.llada_fast_mode);
  update();
}

// Takes effective settings, such as a stats row.
export function isActorAlone({ remask_method: method, unmask_policy: policy, max_tries: tries }) {
  return method === "actor_only" && policy !== "critic" && tries === 1;
}

export const chosenMethod = () => fields.remask_method.value;

// Shows in each empty field the value that the server would use. With `null`, it shows none.
export function showDefaults(planned) {
  for (const field of form.querySelectorAll("input:not([name=seed], [type=checkbox])")) {
    const whenUnset = { count_logit_bias: "0,0,0", edit_threshold: "off" }[field.name] ?? "";
    field.placeholder = planned && !field.disabled ? String(planned[field.name] ?? "") || whenUnset : "";
  }
}

// The request fields that the form sets, for the chosen method.
export function read() {
  const valueOf = (field) => ({ number: field.valueAsNumber, checkbox: true })[field.type] ?? field.value;
  const given = Object.fromEntries([...fields].filter(isChanged).map((field) => [field.name, valueOf(field)]));
  const [method, policy] = [chosenMethod(), fields.unmask_policy.value];
  // Steps without a policy would set the critic's stored policy aside.
  if ("block_steps" in given || policy !== methodDefaults().unmask_policy) given.unmask_policy = policy;
  if (keepsServersMethod()) delete given.remask_method;
  else given.remask_method = method;
  return given;
}

// The same request without anything of the critic's. The gate's threshold is on another scale than the actor's.
export function forActorAlone({ retry, ...request }) {
  const policy = (request.unmask_policy ?? methodDefaults().unmask_policy) === "critic" && server.actor_policy;
  return { ...request, ...policy, remask_method: "actor_only", max_tries: 1, trace_scores: false };
}

const keepsServersMethod = () => chosenMethod() !== "actor_only" && [NO_REMASKING, server.defaults.remask_method].includes(chosenMethod());

// A request that names another method than count_set does not get the policy and tries that the critic stores.
const methodDefaults = () => (keepsServersMethod() || chosenMethod() === "count_set" ? server.defaults : server.baseline_defaults);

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
  select.replaceChildren(...values.map((value) => new Option(LABELS[value] ?? value, value)));
  [select.value, select.dataset.default] = [chosen, usual];
}

function update() {
  if (!server) return;
  const policies = server.unmask_policies.filter((policy) => policy !== "critic" || chosenMethod() !== "actor_only");
  const usual = methodDefaults().unmask_policy;
  fill(fields.unmask_policy, policies, policies.includes(usual) ? usual : server.actor_policy.unmask_policy);
  explain();
}

// Disables each field that would have no effect, and says why under it.
function explain() {
  const [method, policy] = [chosenMethod(), fields.unmask_policy.value];
  const needsCritic = method !== "count_set" && "Only count_set uses this.";
  const isAlone = method === "actor_only";
  const hasOneTry = isAlone || (fields.max_tries.valueAsNumber || methodDefaults().max_tries) <= 1;
  const unused = {
    block_steps: server.policies_without_steps.includes(policy) && `The ${policy} order takes as many steps as it needs.`,
    confidence_threshold: !["threshold", "critic"].includes(policy) && "Only the threshold and critic orders use this.",
    entropy_bound: policy !== "entropy_bounded" && "Only the entropy_bounded order uses this.",
    count_logit_bias: needsCritic,
    max_tries: isAlone && "The actor alone has one try.",
    retry: hasOneTry && "This needs more than one try.",
    trace_scores: (isAlone || method === NO_REMASKING) && hasOneTry && "Only a remask method or a judged try gives scores.",
    ...server.unavailable,
  };
  const hints = {
    confidence_threshold: policy === "critic" ? "The gate's score at which a token is committed." : undefined,
    trace_scores: { count_set: "Marks the tokens that the critic doubts.", low_confidence: "Marks the tokens that the actor finds unlikely." }[method],
  };
  const own = server.defaults.algorithm === "renoise" ? UNDER_RENOISE : {};
  for (const name in own) unused[name] = false;
  for (const field of fields) {
    const meaning = own[field.name] ?? (field.name in MEANINGS ? (MEANINGS[field.name][field.value] ?? "A plug-in.") : (hints[field.name] ?? field.dataset.hint));
    field.disabled = Boolean(unused[field.name]);
    field.parentElement.querySelector("small").textContent = unused[field.name] || meaning;
  }
}

form.addEventListener("input", update);
// The browser cannot point at a bad value in a closed section.
form.addEventListener("invalid", () => (form.parentElement.open = true), true);
