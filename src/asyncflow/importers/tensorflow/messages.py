"""The messages of graphs, SavedModels and checkpoints, and how a file of one is parsed."""

from pathlib import Path

from google.protobuf.message import DecodeError

from asyncflow.errors import FormatError
from asyncflow.importers.common.files import read_file, text_of
from asyncflow.protos import Message, Schema, declare, tensorflow

messages: Schema = declare(
    "tensorflow",
    """
    message AttrValue {
      message ListValue {
        repeated bytes s = 2;
        repeated int64 i = 3;
        repeated float f = 4;
        repeated bool b = 5;
        repeated DataType type = 6;
        repeated TensorShapeProto shape = 7;
        repeated TensorProto tensor = 8;
        repeated NameAttrList func = 9;
      }
      oneof value {
        ListValue list = 1;
        bytes s = 2;
        int64 i = 3;
        float f = 4;
        bool b = 5;
        DataType type = 6;
        TensorShapeProto shape = 7;
        TensorProto tensor = 8;
        string placeholder = 9;
        NameAttrList func = 10;
      }
    }
    message NameAttrList { string name = 1; map<string, AttrValue> attr = 2; }
    message NodeDef {
      string name = 1;
      string op = 2;
      repeated string input = 3;
      map<string, AttrValue> attr = 5;
    }
    message OpDef {
      message ArgDef { string name = 1; string number_attr = 5; string type_list_attr = 6; }
      string name = 1;
      repeated ArgDef input_arg = 2;
      repeated ArgDef output_arg = 3;
    }
    message FunctionDef {
      OpDef signature = 1;
      repeated NodeDef node_def = 3;
      map<string, string> ret = 4;
      map<string, AttrValue> attr = 5;
      map<string, string> control_ret = 6;
    }
    message FunctionDefLibrary {
      message GradientDef { string function_name = 1; string gradient_func = 2; }
      message RegisteredGradient { string gradient_func = 1; string registered_op_type = 2; }
      repeated FunctionDef function = 1;
      repeated GradientDef gradient = 2;
      repeated RegisteredGradient registered_gradients = 3;
    }
    message GraphDef {
      message VersionDef { int32 producer = 1; }
      repeated NodeDef node = 1;
      FunctionDefLibrary library = 2;
      VersionDef versions = 4;
    }

    message AssetFileDef { TensorInfo tensor_info = 1; string filename = 2; }
    message StructuredValue {
      message Nothing {}
      message Values { repeated StructuredValue values = 1; }
      Nothing none_value = 1;
      Values list_value = 51;
      Values tuple_value = 52;
    }
    message SavedObjectGraph {
      message SavedObject {
        message CapturedTensor { string name = 1; string concrete_function = 2; }
        CapturedTensor captured_tensor = 12;
      }
      message SavedConcreteFunction { repeated int32 bound_inputs = 2; StructuredValue output_signature = 4; }
      repeated SavedObject nodes = 1;
      map<string, SavedConcreteFunction> concrete_functions = 2;
    }
    message MetaGraphDef {
      message MetaInfoDef { repeated string tags = 4; map<string, string> function_aliases = 8; }
      message SaverDef { string filename_tensor_name = 1; string restore_op_name = 3; }
      message CollectionDef {
        message NodeList { repeated string value = 1; }
        message Any { string type_url = 1; bytes value = 2; }
        message AnyList { repeated Any value = 1; }
        NodeList node_list = 1;
        AnyList any_list = 5;
      }
      MetaInfoDef meta_info_def = 1;
      GraphDef graph_def = 2;
      SaverDef saver_def = 3;
      map<string, CollectionDef> collection_def = 4;
      map<string, SignatureDef> signature_def = 5;
      repeated AssetFileDef asset_file_def = 6;
      SavedObjectGraph object_graph_def = 7;
    }
    message SavedModel { repeated MetaGraphDef meta_graphs = 2; }

    message BundleHeaderProto { int32 num_shards = 1; int32 endianness = 2; }
    message BundleEntryProto {
      message Slice {
        message Extent { int64 start = 1; oneof has_length { int64 length = 2; } }
        repeated Extent extent = 1;
      }
      DataType dtype = 1;
      TensorShapeProto shape = 2;
      int32 shard_id = 3;
      int64 offset = 4;
      int64 size = 5;
      fixed32 crc32c = 6;
      repeated Slice slices = 7;
    }
    """,
    tensorflow.messages,
)


def read_message(path: Path, kind: str) -> Message:
    """The message in a file, binary or text. People mix up the two suffixes, so the suffix is only a hint."""
    data, reasons = read_file(path), []
    for parse in (
        (_parse_text, _parse_binary) if path.suffix.lower() == ".pbtxt" else (_parse_binary, _parse_text)
    ):
        try:
            message = parse(data, getattr(messages, kind)())
        except (ValueError, DecodeError, RecursionError) as error:
            reasons.append(f"{error!s:.200}")
        else:
            if message.ListFields():
                return message
            reasons.append("it holds nothing of one")
    raise FormatError(f"{path}: it is not a {kind}, or is damaged or cut short ({reasons[0]})")


def _parse_binary(data: bytes, message: Message) -> Message:
    message.ParseFromString(data)
    return message


def _parse_text(data: bytes, message: Message) -> Message:
    from google.protobuf import text_format  # Slow to import, and seldom needed.

    try:
        return text_format.Parse(text_of(data), message, allow_unknown_field=True)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8; if it is text, save it as UTF-8") from None
    except text_format.Error as error:
        raise ValueError(str(error)) from None
