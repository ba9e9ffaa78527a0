// Compiles and runs typical TypeScript before the snapshot, so that V8 has compiled the compiler.

'use strict';

const { unlinkSync, writeFileSync } = require('node:fs');
const Module = require('node:module');

// After a few rounds, V8 has machine code for the busiest functions.
const ROUNDS = 20;

const SCRIPT = `
import path, { join, type ParsedPath } from 'node:path';
import * as fs from 'fs';
/** A comment. */
interface Shape<T = number> { readonly size: T; name?: string; area(): number; [key: string]: any }
type Pair<T extends object> = [first: keyof T, ...rest: (string | null)[]] | { a: typeof fs };
type Loose<T> = T extends (infer U)[] ? U : { [K in keyof T]?: T[K] & (() => void) };
enum Color { Red, Green = 1 << 2, Blue = 'blue' }
namespace Tools { export const twice = (n: number): number => n * 2; }
const mark = (target: unknown) => {};
abstract class Base { protected static count = 0; #own = 1; abstract area(): number; }
@mark
class Square extends Base implements Shape {
  private items: Map<string, number[]> = new Map();
  constructor(public readonly size: number) { super(); }
  get side(): number { return this.size; }
  override area() { return this.size ** 2; }
}
export async function handler<T>({ a, b = 2 }: Record<string, T>, ...rest: T[]): Promise<void> {
  for (const [key, value] of Object.entries({ a, b, ...rest } as const)) await value!;
  for (let i = 0; i < 3; i++) if (i % 2 === 0 && !a) continue; else break;
  while (false) switch (typeof a) { case 'string': return; default: throw new Error(\`\${a}!\`); }
}
function isText(it: unknown): it is string { return /^a+$/.test(<string>it ?? '') ? true : false; }
let names: string[] = [join('a', path.sep)].map((it) => it?.trim()) satisfies string[];
try { new Square(Color.Green).area(); } catch (error: any) { console.log(error); } finally {}
export default new Error().stack;
`;

/**
 * @param {string} directory
 * @param {typeof import('./compiler.js')} compiler
 */
module.exports = (directory, compiler) => {
  const path = `${directory}/sample.ts`;
  writeFileSync(path, SCRIPT);
  /** @type {any} */ (Module)._load(path, null, false);
  unlinkSync(path);
  for (let round = 0; round < ROUNDS; round++) {
    const ending = round % 2 ? 'await 0;' : '';
    compiler.compileFile(`${directory}/sample${round}.ts`, SCRIPT + ending, {});
  }
  compiler.compileCell(SCRIPT, '<warm-up>', directory);
};
