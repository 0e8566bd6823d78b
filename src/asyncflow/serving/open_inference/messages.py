"""The protocol's gRPC messages, with the fields that this server reads or writes."""

from asyncflow.protos import Schema, declare

messages: Schema = declare(
    "inference",
    """
    message Empty {}
    // The requests of ModelReady, ModelMetadata, ModelConfig and ModelStatistics.
    message ModelRequest { string name = 1; string version = 2; }
    // The replies of ServerLive, ServerReady and ModelReady.
    message Answer { bool yes = 1; }
    message ServerMetadataResponse { string name = 1; string version = 2; repeated string extensions = 3; }
    message ModelMetadataResponse {
      message TensorMetadata { string name = 1; string datatype = 2; repeated int64 shape = 3; }
      string name = 1;
      repeated string versions = 2;
      string platform = 3;
      repeated TensorMetadata inputs = 4;
      repeated TensorMetadata outputs = 5;
    }

    message InferParameter {
      oneof parameter_choice {
        bool bool_param = 1;
        int64 int64_param = 2;
        string string_param = 3;
        double double_param = 4;
        uint64 uint64_param = 5;
      }
    }
    message InferTensorContents {
      repeated bool bool_contents = 1;
      repeated int32 int_contents = 2;
      repeated int64 int64_contents = 3;
      repeated uint32 uint_contents = 4;
      repeated uint64 uint64_contents = 5;
      repeated float fp32_contents = 6;
      repeated double fp64_contents = 7;
      repeated bytes bytes_contents = 8;
    }
    message InferTensor {
      string name = 1;
      string datatype = 2;
      repeated int64 shape = 3;
      map<string, InferParameter> parameters = 4;
      InferTensorContents contents = 5;
    }
    message ModelInferRequest {
      message InferRequestedOutputTensor { string name = 1; map<string, InferParameter> parameters = 2; }
      string model_name = 1;
      string model_version = 2;
      string id = 3;
      map<string, InferParameter> parameters = 4;
      repeated InferTensor inputs = 5;
      repeated InferRequestedOutputTensor outputs = 6;
      repeated bytes raw_input_contents = 7;
    }
    message ModelInferResponse {
      string model_name = 1;
      string model_version = 2;
      string id = 3;
      map<string, InferParameter> parameters = 4;
      repeated InferTensor outputs = 5;
      repeated bytes raw_output_contents = 6;
    }
    // A ModelInferRequest with only what chooses the model.
    message InferOutline { string model_name = 1; string model_version = 2; string id = 3; }
    // It holds a ModelInferResponse that is serialized already, which looks the same on the wire.
    message ModelStreamInferResponse { string error_message = 1; bytes infer_response = 2; }

    enum DataType {
      TYPE_INVALID = 0; TYPE_BOOL = 1; TYPE_UINT8 = 2; TYPE_UINT16 = 3; TYPE_UINT32 = 4; TYPE_UINT64 = 5;
      TYPE_INT8 = 6; TYPE_INT16 = 7; TYPE_INT32 = 8; TYPE_INT64 = 9; TYPE_FP16 = 10; TYPE_FP32 = 11;
      TYPE_FP64 = 12; TYPE_STRING = 13; TYPE_BF16 = 14;
    }
    message ModelInput {
      string name = 1;
      DataType data_type = 2;
      repeated int64 dims = 4;
      bool optional = 8;
    }
    message ModelOutput {
      string name = 1;
      DataType data_type = 2;
      repeated int64 dims = 3;
      string label_filename = 4;
    }
    message ModelTransactionPolicy { bool decoupled = 1; }
    message ModelConfig {
      string name = 1;
      string platform = 2;
      int32 max_batch_size = 4;
      repeated ModelInput input = 5;
      repeated ModelOutput output = 6;
      string backend = 17;
      ModelTransactionPolicy model_transaction_policy = 19;
    }
    message ModelConfigResponse { ModelConfig config = 1; }

    message StatisticDuration { uint64 count = 1; uint64 ns = 2; }
    message InferStatistics {
      StatisticDuration success = 1;
      StatisticDuration fail = 2;
      StatisticDuration queue = 3;
      StatisticDuration compute_input = 4;
      StatisticDuration compute_infer = 5;
      StatisticDuration compute_output = 6;
      StatisticDuration cache_hit = 7;
      StatisticDuration cache_miss = 8;
    }
    message InferBatchStatistics {
      uint64 batch_size = 1;
      StatisticDuration compute_input = 2;
      StatisticDuration compute_infer = 3;
      StatisticDuration compute_output = 4;
    }
    message ModelStatistics {
      string name = 1;
      string version = 2;
      uint64 last_inference = 3;
      uint64 inference_count = 4;
      uint64 execution_count = 5;
      InferStatistics inference_stats = 6;
      repeated InferBatchStatistics batch_stats = 7;
    }
    message ModelStatisticsResponse { repeated ModelStatistics model_stats = 1; }

    message RepositoryIndexRequest { bool ready = 2; }
    message RepositoryIndexResponse {
      message ModelIndex { string name = 1; string version = 2; string state = 3; string reason = 4; }
      repeated ModelIndex models = 1;
    }
    // The requests of RepositoryModelLoad and RepositoryModelUnload. Only the parameters' names matter.
    message RepositoryModelRequest { string model_name = 2; map<string, Empty> parameters = 3; }
    """,
)
