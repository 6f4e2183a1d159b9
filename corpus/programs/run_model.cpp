// run_model MODEL RAW OUTPUTS: runs a model through ONNX Runtime's C API, and writes output N to OUTPUTS/N.bin.
#include <onnxruntime_c_api.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <list>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace fs = std::filesystem;

const OrtApi* ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
const int CANNOT_TELL = 125;
const std::map<std::string, ONNXTensorElementDataType> TYPES = {
    {"float32", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT}, {"float64", ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},
    {"float16", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16}, {"bool", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL},
    {"int8", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8}, {"uint8", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8},
    {"int32", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32}, {"int64", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64}};

void check(OrtStatus* status) {
  if (status) {
    std::cerr << ort->GetErrorMessage(status) << "\n";
    std::exit(1);
  }
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

int main(int argc, char** argv) {
  if (argc != 4) return CANNOT_TELL;
  const fs::path model = argv[1], raw = argv[2], outputs = argv[3];

  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtSession* session;
  OrtAllocator* allocator;
  OrtMemoryInfo* memory;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "run_model", &environment));
  check(ort->DisableTelemetryEvents(environment));
  check(ort->CreateSessionOptions(&options));  // your provider and your settings go here
  check(ort->CreateSession(environment, model.c_str(), options, &session));
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));

  std::list<std::string> kept;  // the runtime borrows the names and the bytes
  std::vector<const char*> input_names;
  std::vector<OrtValue*> inputs;
  std::ifstream listing(raw / "inputs.txt");
  for (std::string line; std::getline(listing, line);) {
    const auto fields = split(line, '\t');  // file, type, shape, name
    if (!TYPES.count(fields[1])) return CANNOT_TELL;
    std::vector<int64_t> shape;
    for (const auto& size : split(fields[2], 'x')) shape.push_back(std::stoll(size));
    std::ifstream file(raw / fields[0], std::ios::binary);
    auto& bytes = kept.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    check(ort->CreateTensorWithDataAsOrtValue(memory, bytes.data(), bytes.size(), shape.data(), shape.size(),
                                              TYPES.at(fields[1]), &inputs.emplace_back()));
    input_names.push_back(kept.emplace_back(fields[3]).c_str());
  }

  size_t count;
  check(ort->SessionGetOutputCount(session, &count));
  std::vector<char*> output_names(count);
  for (size_t at = 0; at < count; at++) check(ort->SessionGetOutputName(session, at, allocator, &output_names[at]));
  std::vector<OrtValue*> results(count);
  check(ort->Run(session, nullptr, input_names.data(), inputs.data(), inputs.size(), output_names.data(), count,
                 results.data()));

  for (size_t at = 0; at < count; at++) {
    void* data;
    size_t size;
    check(ort->GetTensorMutableData(results[at], &data));
    check(ort->GetTensorSizeInBytes(results[at], &size));
    std::ofstream(outputs / (std::to_string(at) + ".bin"), std::ios::binary).write(static_cast<char*>(data), size);
  }
}
