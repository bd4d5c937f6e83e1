"use strict";

const js = require("@eslint/js");

module.exports = [
  js.configs.recommended,
  {
    files: ["tests/**"],
    languageOptions: { sourceType: "commonjs", globals: { console: "readonly", process: "readonly" } },
  },
  // no-undef is off because ESLint does not know the browser's globals. tsc does, and reports undefined names.
  {
    files: ["server/console/*.js"],
    rules: { "no-undef": "off", eqeqeq: ["error", "smart"], "prefer-const": ["error", { destructuring: "all" }] },
  },
];
