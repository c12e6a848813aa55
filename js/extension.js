// Gives each of the pack's nodes its editor or its report, and words to find it by.
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { Editor } from "./editor.js";
import { addReport } from "./reports.js";
import { isOurs, listen, track } from "./results.js";
import { keepWheel } from "./widgets.js";

const ALIASES = {
  SemBindPrompt:
    "clip text encode, text encode, regional, regional prompt, attention couple, color, colour, color bleed, attribute, characters",
  SemBindSubject: "regional, regional lora, character lora, lora mask",
  SemBindMasks: "character mask, segment, inpaint mask, regional",
  SemBindExtract: "parse prompt, attribute, subjects",
  SemBindLLMPrompt: "parse prompt, language model",
  SemBindFromLLM: "parse prompt, language model",
  SemBindEdit: "correct prompt, attribute, subjects, relation",
  SemBindEncode: "text encode, conditioning",
  SemBindStructure: "noun phrase, attribute, color, colour",
  SemBindRBind: "rbind, attention guidance, attribute, color, colour",
  SemBindKSampler: "rbind, attention guidance, attribute, color, colour, attend and excite",
  SemBindSettings: "rbind",
  SemBindInspect: "heatmap, heat map, attention map, daam",
};

app.registerExtension({
  name: "semantic-binding",
  beforeRegisterVueAppNodeDefs(definitions) {
    for (const definition of definitions.filter(({ name }) => name in ALIASES)) {
      definition.search_aliases = ["semantic binding", ...ALIASES[definition.name].split(", ")];
    }
  },
  setup() {
    document.head.append(
      element("link", { rel: "stylesheet", href: new URL("editor.css", import.meta.url) }),
    );
    window.addEventListener("wheel", keepWheel, { capture: true, passive: true });
    listen();
  },
  nodeCreated(node) {
    if (!isOurs(node.comfyClass)) return;
    track(node);
    if (["SemBindPrompt", "SemBindEdit"].includes(node.comfyClass)) new Editor(node);
    else addReport(node);
  },
});
