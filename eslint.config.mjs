// `make lint-js` checks each page's scripts as one program, since they share one scope.
const browser = `addEventListener Blob cancelAnimationFrame confirm crypto document fetch FormData getComputedStyle history
  IntersectionObserver localStorage location requestAnimationFrame setTimeout URL URLSearchParams`;
const rules = `eqeqeq no-const-assign no-dupe-keys no-redeclare no-self-assign no-undef no-unreachable no-unused-vars no-var
  prefer-const semi`;
const mapNames = (names, value) => Object.fromEntries(names.split(/\s+/).map(name => [name, value]));

export default [{languageOptions: {sourceType: "script", globals: mapNames(browser, "readonly")}, rules: mapNames(rules, "error")}];
