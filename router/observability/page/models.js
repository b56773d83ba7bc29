// Draws the card that lists the models, and fills the prompt box's choice of model.

const MODEL_HEADINGS = [
  "Model", "State", "Workers", "Requests/s", "TTFT, p95", "Inter-token, p95", "Cache hit rate",
  "Refused / failed",
];

const isResting = (model) => model.state === "asleep" || model.state === "waking";

// The page's other figures already describe a single model, unless it is asleep.
function modelCards({ models = [], traffic = {} }, { models: minutes = {} }) {
  if (models.length < 2 && !models.some(isResting)) return [];
  const rows = models.map((model) => modelRow(model, minutes[model.name]));
  const splits = Object.entries(traffic).map(([name, shares]) => {
    const sides = Object.entries(shares).map(([side, share]) => `${side} ${number(100 * share)}%`);
    return element("p", "", element("small", "", `${name} is split between ${sides.join(", ")}`));
  });
  const title = element("h2", "", "Models");
  return [keyed("models", element("section", "", title, table(MODEL_HEADINGS, rows), ...splits))];
}

function modelRow(model, minute) {
  const name = element("span", "", model.name);
  name.title = model.source;
  const cells = [
    name,
    stateLabel(model.starting ? "starting" : model.state),
    number(model.ready_workers),
    number(minute?.requests_per_s),
    duration(minute?.first_token_ms.p95),
    duration(minute?.inter_token_ms.p95),
    percent(minute?.hit_rate),
    `${number(minute?.refusals)} / ${number(minute?.failures)}`,
  ];
  return keyed(model.name, tableRow(cells));
}

// Any tenant may ask for this list, and gets only the models that it may use.
async function offerModels() {
  const askedWith = apiKey;
  const { data = [] } = await getJson("v1/models").catch(() => ({}));
  if (askedWith !== apiKey) return;
  refill(byId("try-model"), ...data.map(({ id }) => keyed(id, element("option", "", id))));
  byId("try-model").hidden = data.length < 2;
}
