"use strict";

const js = require("@eslint/js");

module.exports = [
  js.configs.recommended,
  {
    files: ["tests/**"],
    languageOptions: { sourceType: "commonjs", globals: { console: "readonly", process: "readonly" } },
  },
  // The type checker knows the browser's names.
  {
    files: ["server/console/*.js"],
    rules: { "no-undef": "off", eqeqeq: ["error", "smart"], "prefer-const": ["error", { destructuring: "all" }] },
  },
];
