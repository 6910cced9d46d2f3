// SPDX-License-Identifier: MIT OR Apache-2.0
// Builds trees, prints them and reads them back: deep and varied stacks for an interpreter.

const grow = (depth, seed) =>
  depth === 0 ? `leaf${seed % 97}` : [1, 2, 3].slice(seed % 2).map((n) => grow(depth - 1, (seed * 31 + n) % 9973));
const print = (tree) => (Array.isArray(tree) ? `(${tree.map(print).join(" ")})` : tree);

function read(tokens) {
  const token = tokens.pop();
  if (token !== "(") return token.toUpperCase();
  const list = [];
  while (tokens.at(-1) !== ")") list.push(read(tokens));
  tokens.pop();
  return list;
}

for (let round = 0; round < 40; round++) read(print(grow(9, round)).match(/[()]|\w+/g).reverse());
