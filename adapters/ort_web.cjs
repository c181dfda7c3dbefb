// ONNX Runtime Web as a long-lived program that takes .npy files; see docs/reference/programs.md.
const fs = require("fs");
const { dirname, join } = require("path");
const readline = require("readline");
const ort = require("onnxruntime-web");

const TYPES = {
  b1: ["bool", Uint8Array], u1: ["uint8", Uint8Array], i1: ["int8", Int8Array],
  u2: ["uint16", Uint16Array], i2: ["int16", Int16Array], f2: ["float16", globalThis.Float16Array ?? Uint16Array],
  u4: ["uint32", Uint32Array], i4: ["int32", Int32Array], f4: ["float32", Float32Array],
  u8: ["uint64", BigUint64Array], i8: ["int64", BigInt64Array], f8: ["float64", Float64Array],
};

// Return the .npy file at `path` as an ort.Tensor.
function readTensor(path) {
  const file = fs.readFileSync(path);
  const start = 10 + file.readUInt16LE(8);
  const [, code, shape] = file.toString("latin1", 10, start).match(/'.(\w+)', 'fortran.*\((.*)\)/);
  if (!TYPES[code]) throw Object.assign(new Error(`it has no tensors of ${code}`), { status: 77 });
  const [type, TypedArray] = TYPES[code];
  const data = new TypedArray(new Uint8Array(file.subarray(start)).buffer);
  return new ort.Tensor(type, data, (shape.match(/\d+/g) ?? []).map(Number));
}

// Write an ort.Tensor to `path` as a .npy file.
function writeTensor(path, { type, dims, data }) {
  const code = Object.keys(TYPES).find((key) => TYPES[key][0] === type);
  const shape = dims.map((size) => `${size},`).join("");
  const header = `{'descr': '<${code}', 'fortran_order': False, 'shape': (${shape})}\n`;
  const start = Buffer.from(`\x93NUMPY\x01\x00..${header}`, "latin1");
  start.writeUInt16LE(header.length, 8);
  fs.writeFileSync(path, Buffer.concat([start, Buffer.from(data.buffer, data.byteOffset, data.byteLength)]));
}

// Return the path and data of each file that a tensor's "location" names in the model's `bytes`.
// The WebAssembly module has no file system, so it cannot read them itself.
function readExternalData(modelPath, bytes) {
  // Each value follows its length, a varint of one or two bytes.
  const entries = bytes.toString("latin1").matchAll(/\n\x08location\x12([\x80-\xff]?[\x01-\x7f])/g);
  const names = [...entries].map(({ index, 0: header, 1: varint }) => {
    const size = Buffer.from(varint, "latin1").reduceRight((high, byte) => high * 128 + (byte & 127), 0);
    return bytes.toString("utf8", index + header.length, index + header.length + size);
  });
  return [...new Set(names)].map((path) => ({ path, file: join(dirname(modelPath), path) }))
    .filter(({ path, file }) => !path.split("/").includes("..") && fs.existsSync(file))
    .map(({ path, file }) => ({ path, data: fs.readFileSync(file) }));
}

// Run the model on the files in `inputDirectory`, and write its outputs to `outputDirectory`.
async function runModel(modelPath, inputDirectory, outputDirectory) {
  const bytes = fs.readFileSync(modelPath);
  const session = await ort.InferenceSession.create(bytes, { externalData: readExternalData(modelPath, bytes) });
  try {
    const feeds = session.inputNames.map((name, index) => [name, readTensor(`${inputDirectory}/input_${index}.npy`)]);
    const results = await session.run(Object.fromEntries(feeds));
    session.outputNames.forEach((name, index) => writeTensor(`${outputDirectory}/output_${index}.npy`, results[name]));
  } finally {
    await session.release();
  }
}

// Handle one request for each line of stdin.
async function serveRequests() {
  ort.env.wasm.numThreads = 1;
  for await (const line of readline.createInterface({ input: process.stdin })) {
    console.log("onnx-matrix begin");
    let status = 0;
    try {
      await runModel(...line.split("\t"));
    } catch (error) {
      // Older releases throw only the address of a C++ exception.
      console.log(typeof error === "number" ? "it threw a C++ exception with no message" : error.message ?? String(error));
      // After a trap, the module's memory is in an undefined state.
      if (error instanceof WebAssembly.RuntimeError) process.abort();
      status = error.status ?? 1;
    }
    console.log(`onnx-matrix done ${status}`);
  }
}

if (process.argv[2] === "--version") console.log(ort.env.versions.web);
else serveRequests();
