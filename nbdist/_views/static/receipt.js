// Tells the kernel whether a report has reached this page. It has no view, so a saved notebook holds no trace of it.

const MILLISECONDS_BETWEEN_LOOKS = 100;
const LOOKS_UNTIL_ABSENT = 20;

export default {
  initialize({ model }) {
    let looks = 0;
    const timer = setInterval(() => {
      const isHere = document.querySelector(`[data-receipt="${CSS.escape(model.get("name"))}"]`) !== null;
      if (isHere) clearInterval(timer);
      if (isHere || ++looks === LOOKS_UNTIL_ABSENT) model.send({ isHere });
    }, MILLISECONDS_BETWEEN_LOOKS);
    return () => clearInterval(timer);
  },
};
