// What the worker's page can do. Models and tensors come and go over HTTP, since the driver's pipe is slow.
const KINDS = {
  float32: Float32Array, float64: Float64Array, float16: Uint16Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
let session = null;

const fetched = async (name) => (await fetch(name)).arrayBuffer();

const reporting = (step) => async (given) => {
  try {
    return await step(given);
  } catch (error) {
    return { error: String(error?.message ?? error), trapped: error instanceof WebAssembly.RuntimeError };
  }
};

window.adapter = async () => {
  // A browser that has just started may restart its GPU process, and answers the request under way with null.
  const found = (await navigator.gpu?.requestAdapter()) ?? (await navigator.gpu?.requestAdapter());
  const info = found?.info ?? {};
  const name = [info.vendor, info.architecture, info.description].filter(Boolean).join(" ");
  return found ? { name, float16: found.features.has("shader-f16") } : null;
};

window.open_model = reporting(async (options) => {
  const next = await ort.InferenceSession.create(new Uint8Array(await fetched("model")), options);
  // Only now: with no session left, the native build gives up its device and all the shaders that it has compiled.
  await session?.release();
  session = next;
  return {};
});

window.run_model = reporting(async (inputs) => {
  const all = await fetched("inputs");
  const feed = Object.fromEntries(inputs.map(({ name, type, dims, start, end, texts }) =>
    [name, new ort.Tensor(type, texts ?? new KINDS[type](all.slice(start, end)), dims)]));
  const results = await session.run(feed);
  const tensors = session.outputNames.map((name) => results[name]);
  const numbers = tensors.filter(({ type }) => type !== "string").map(({ data }) => data);
  await fetch("outputs", { method: "POST", body: await new Blob(numbers).arrayBuffer() });
  const described = ({ type, dims, data }) =>
    (type === "string" ? { type, dims, texts: data, size: 0 } : { type, dims, size: data.byteLength });
  return { outputs: tensors.map(described) };
});
