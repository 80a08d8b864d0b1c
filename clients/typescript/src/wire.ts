// Names for the types that are generated from the API's description.
import type { components, paths } from "./generated/api.js";

export type Schemas = components["schemas"];
export type Method = "get" | "post" | "put" | "patch" | "delete";

/** The routes that take a method. */
export type Route<M extends Method> = {
  [R in keyof paths]: paths[R] extends Record<M, object> ? R : never;
}[keyof paths];

type Json<T> = T extends { content: { "application/json": infer Value } } ? Value : never;
type Operation<M extends Method, R extends keyof paths> = NonNullable<paths[R][M]>;

export type Body<M extends Method, R extends keyof paths> =
  Operation<M, R> extends { requestBody?: infer B } ? Json<NonNullable<B>> : never;
export type Query<M extends Method, R extends keyof paths> =
  Operation<M, R> extends { parameters: { query?: infer Q } } ? NonNullable<Q> : never;
export type Reply<M extends Method, R extends keyof paths> =
  Operation<M, R> extends { responses: { 200: infer Ok } } ? Json<Ok> : never;

export const USER_HEADER = "X-Freestyle-Vm-Linux-User-Id";

export interface CallOptions {
  /** Stops waiting. What the daemon has begun goes on. */
  signal?: AbortSignal;
}
