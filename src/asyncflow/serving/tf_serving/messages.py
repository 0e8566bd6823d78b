"""TF Serving's messages, with the fields that this server reads or writes."""

from asyncflow.protos import Schema, declare, tensorflow

_well_known = declare(
    "google.protobuf",
    """
    message Any { string type_url = 1; bytes value = 2; }
    message BoolValue { bool value = 1; }
    message Int64Value { int64 value = 1; }
    message StringValue { string value = 1; }
    """,
)

messages: Schema = declare(
    "tensorflow.serving",
    """
    message ModelSpec {
      string name = 1;
      oneof version_choice { google.protobuf.Int64Value version = 2; string version_label = 4; }
      string signature_name = 3;
    }
    message StatusProto { int32 error_code = 1; string error_message = 2; }

    message PredictRequest {
      ModelSpec model_spec = 1;
      map<string, TensorProto> inputs = 2;
      repeated string output_filter = 3;
    }
    message PredictResponse { map<string, TensorProto> outputs = 1; ModelSpec model_spec = 2; }

    message ExampleList { repeated Example examples = 1; }
    message ExampleListWithContext { repeated Example examples = 1; Example context = 2; }
    message Input {
      oneof kind { ExampleList example_list = 1; ExampleListWithContext example_list_with_context = 2; }
    }
    message Class { string label = 1; float score = 2; }
    message Classifications { repeated Class classes = 1; }
    message ClassificationResult { repeated Classifications classifications = 1; }
    message ClassificationRequest { ModelSpec model_spec = 1; Input input = 2; }
    message ClassificationResponse { ClassificationResult result = 1; ModelSpec model_spec = 2; }
    message Regression { float value = 1; }
    message RegressionResult { repeated Regression regressions = 1; }
    message RegressionRequest { ModelSpec model_spec = 1; Input input = 2; }
    message RegressionResponse { RegressionResult result = 1; ModelSpec model_spec = 2; }
    message InferenceTask { ModelSpec model_spec = 1; string method_name = 2; }
    message InferenceResult {
      ModelSpec model_spec = 1;
      oneof result { ClassificationResult classification_result = 2; RegressionResult regression_result = 3; }
    }
    message MultiInferenceRequest { repeated InferenceTask tasks = 1; Input input = 2; }
    message MultiInferenceResponse { repeated InferenceResult results = 1; }

    // Any of the requests above, with only what chooses the model.
    message RequestOutline { ModelSpec model_spec = 1; }
    message MultiInferenceOutline { repeated InferenceTask tasks = 1; }

    message SignatureDefMap { map<string, SignatureDef> signature_def = 1; }
    message GetModelMetadataRequest { ModelSpec model_spec = 1; repeated string metadata_field = 2; }
    message GetModelMetadataResponse {
      ModelSpec model_spec = 1;
      map<string, google.protobuf.Any> metadata = 2;
    }
    message GetModelStatusRequest { ModelSpec model_spec = 1; }
    message ModelVersionStatus {
      enum State { UNKNOWN = 0; START = 10; LOADING = 20; AVAILABLE = 30; UNLOADING = 40; END = 50; }
      int64 version = 1;
      State state = 2;
      StatusProto status = 3;
    }
    message GetModelStatusResponse { repeated ModelVersionStatus model_version_status = 1; }

    message ServableVersionPolicy {
      message Latest { uint32 num_versions = 1; }
      message All {}
      message Specific { repeated int64 versions = 1; }
      oneof policy_choice { Latest latest = 100; All all = 101; Specific specific = 102; }
    }
    message LoggingConfig {
      message LogCollectorConfig { string type = 1; string filename_prefix = 2; }
      message SamplingConfig { double sampling_rate = 1; int32 attributes = 2; }
      LogCollectorConfig log_collector_config = 1;
      SamplingConfig sampling_config = 2;
    }
    message ModelConfig {
      enum ModelType { MODEL_TYPE_UNSPECIFIED = 0; TENSORFLOW = 1; OTHER = 2; }
      string name = 1;
      string base_path = 2;
      ModelType model_type = 3;
      string model_platform = 4;
      LoggingConfig logging_config = 6;
      ServableVersionPolicy model_version_policy = 7;
      map<string, int64> version_labels = 8;
    }
    message ModelConfigList { repeated ModelConfig config = 1; }
    message ModelServerConfig { ModelConfigList model_config_list = 1; }
    message ReloadConfigRequest { ModelServerConfig config = 1; }
    message ReloadConfigResponse { StatusProto status = 1; }

    // These two are only ever read as text, where a field's number plays no part.
    message BatchingParameters {
      google.protobuf.Int64Value max_batch_size = 1;
      google.protobuf.Int64Value batch_timeout_micros = 2;
      google.protobuf.Int64Value max_enqueued_batches = 3;
      google.protobuf.Int64Value num_batch_threads = 4;
      google.protobuf.StringValue thread_pool_name = 5;
      repeated int64 allowed_batch_sizes = 6;
      bool pad_variable_length_inputs = 7;
      google.protobuf.BoolValue enable_large_batch_splitting = 8;
      google.protobuf.Int64Value max_execution_batch_size = 9;
    }
    message MonitoringConfig {
      message PrometheusConfig { bool enable = 1; string path = 2; }
      PrometheusConfig prometheus_config = 1;
    }

    message PredictionLog {
      message ClassifyLog { ClassificationRequest request = 1; }
      message RegressLog { RegressionRequest request = 1; }
      message MultiInferenceLog { MultiInferenceRequest request = 1; }
      message PredictLog { PredictRequest request = 1; }
      oneof log_type {
        ClassifyLog classify_log = 2;
        RegressLog regress_log = 3;
        MultiInferenceLog multi_inference_log = 4;
        PredictLog predict_log = 6;
      }
    }
    """,
    tensorflow.messages,
    _well_known,
)
