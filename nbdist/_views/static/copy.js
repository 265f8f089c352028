// Copies the element before it. Without scripts it stays an empty, unknown tag, so no dead button shows.
if (!customElements.get("nbdist-copy")) {
  customElements.define(
    "nbdist-copy",
    class extends HTMLElement {
      constructor() {
        super();
        const button = Object.assign(document.createElement("button"), { textContent: "Copy", part: "button" });
        button.ariaLive = "polite";
        button.onclick = async () => {
          button.textContent = (await this.copy()) ? "Copied" : "Selected";
          setTimeout(() => (button.textContent = "Copy"), 2000);
        };
        this.attachShadow({ mode: "open" }).append(button);
      }

      async copy() {
        const code = this.previousElementSibling;
        try {
          await navigator.clipboard.writeText(code.textContent);
          return true;
        } catch {
          // A page served over plain http has no clipboard API.
          getSelection().selectAllChildren(code);
          return document.execCommand("copy");
        }
      }
    },
  );
}
