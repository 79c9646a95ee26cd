// Writes an explorer's still picture into its notebook, for Save to keep. The kernel can update
// an output only in the page that ran the cell, so its updates are lost once that page is reloaded.

const WIDGET = "application/vnd.jupyter.widget-view+json";

function keep(model) {
  // Only JupyterLab and Jupyter Notebook give a widget its notebook.
  for (const { outputs } of model.widget_manager.context?.model.cells ?? []) {
    for (let index = 1; index < (outputs?.length ?? 0); index++) {
      const follows = outputs.get(index - 1).data[WIDGET]?.model_id === model.get("explorer_id");
      const data = model.get("data");
      if (follows && outputs.get(index).data["text/html"] !== data["text/html"]) {
        outputs.set(index, { output_type: "display_data", data, metadata: {} });
      }
    }
  }
}

export default {
  initialize({ model }) {
    model.on("change:data", () => keep(model));
    keep(model);
  },
};
