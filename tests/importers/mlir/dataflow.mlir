module attributes {tf.versions = {bad_consumers = [], min_consumer = 0 : i32, producer = 2474 : i32}} {
  func.func @main() {
    tf_executor.graph {
      %output, %token, %control = tf_executor.NextIteration.Source : tensor<*xf32> {T = f32, device = ""}
      %output_0, %token_1, %control_2 = tf_executor.NextIteration.Source : tensor<*xi32> {T = i32, device = ""}
      %outputs, %control_3 = tf_executor.island wraps "tf.Const"() <{value = dense<0> : tensor<1xi32>}> {device = ""} : () -> tensor<1xi32>
      %outputs_4, %control_5 = tf_executor.island wraps "tf.Const"() <{value = dense<0.000000e+00> : tensor<f32>}> {device = ""} : () -> tensor<f32>
      %outputs_6, %control_7 = tf_executor.island wraps "tf.Const"() <{value = dense<0> : tensor<i32>}> {device = ""} : () -> tensor<i32>
      %output_8, %control_9 = tf_executor.Enter %outputs_6 frame "while/while_context" : (tensor<i32>) -> (tensor<*xi32>, !tf_executor.control) {T = i32, device = ""}
      %output_10, %value_index, %control_11 = tf_executor.Merge %output_8, %output_0 : tensor<*xi32> {N = 2 : i64, T = i32, device = ""}
      %outputs_12, %control_13 = tf_executor.island(%control_11) wraps "tf.Const"() <{value = dense<3> : tensor<i32>}> {device = ""} : () -> tensor<i32>
      %outputs_14, %control_15 = tf_executor.island wraps "tf.Less"(%output_10, %outputs_12) {device = ""} : (tensor<*xi32>, tensor<i32>) -> tensor<*xi1>
      %output_16, %control_17 = tf_executor.LoopCond %outputs_14 : (tensor<*xi1>) -> (tensor<i1>, !tf_executor.control) {device = ""}
      %falseOutput, %trueOutput, %control_18 = tf_executor.Switch %output_10, %output_16 : tensor<*xi32> {T = i32, _class = ["loc:@while/Merge"], device = ""}
      %output_19, %control_20 = tf_executor.Exit %falseOutput : tensor<*xi32> {T = i32, device = ""}
      %outputs_21, %control_22 = tf_executor.island wraps "tf.Identity"(%trueOutput) {device = ""} : (tensor<*xi32>) -> tensor<*xi32>
      %outputs_23, %control_24 = tf_executor.island(%control_22) wraps "tf.Const"() <{value = dense<1> : tensor<i32>}> {device = ""} : () -> tensor<i32>
      %outputs_25, %control_26 = tf_executor.island wraps "tf.AddV2"(%outputs_21, %outputs_23) {device = ""} : (tensor<*xi32>, tensor<i32>) -> tensor<*xi32>
      tf_executor.NextIteration.Sink[%token_1] %outputs_25 : tensor<*xi32> {T = i32, device = ""}
      %outputs_27, %control_28 = tf_executor.island(%control_22) wraps "tf.Const"() <{value = dense<2.000000e+00> : tensor<f32>}> {device = ""} : () -> tensor<f32>
      %outputs_29, %control_30 = tf_executor.island wraps "tf.Placeholder"() {device = "", shape = #tf_type.shape<?>} : () -> tensor<?xf32>
      %outputs_31, %control_32 = tf_executor.island wraps "tf.Sum"(%outputs_29, %outputs) <{keep_dims = false}> {device = ""} : (tensor<?xf32>, tensor<1xi32>) -> tensor<f32>
      %outputs_33, %control_34 = tf_executor.island wraps "tf.Greater"(%outputs_31, %outputs_4) {device = ""} : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %falseOutput_35, %trueOutput_36, %control_37 = tf_executor.Switch %outputs_33, %outputs_33 : tensor<i1> {T = i1, device = ""}
      %outputs_38, %control_39 = tf_executor.island wraps "tf.Identity"(%falseOutput_35) {device = ""} : (tensor<i1>) -> tensor<i1>
      %outputs_40, %control_41 = tf_executor.island(%control_39) wraps "tf.Const"() <{value = dense<2.000000e+00> : tensor<f32>}> {device = ""} : () -> tensor<f32>
      %outputs_42, %control_43 = tf_executor.island wraps "tf.Identity"(%trueOutput_36) {device = ""} : (tensor<i1>) -> tensor<i1>
      %outputs_44, %control_45 = tf_executor.island(%control_43) wraps "tf.Const"() <{value = dense<1.000000e+00> : tensor<f32>}> {device = ""} : () -> tensor<f32>
      %outputs_46, %control_47 = tf_executor.island wraps "tf.Identity"(%outputs_33) {device = ""} : (tensor<i1>) -> tensor<i1>
      %falseOutput_48, %trueOutput_49, %control_50 = tf_executor.Switch %outputs_29, %outputs_46 : tensor<?xf32> {T = f32, _class = ["loc:@x"], device = ""}
      %outputs_51, %control_52 = tf_executor.island wraps "tf.AddV2"(%trueOutput_49, %outputs_44) {device = ""} : (tensor<?xf32>, tensor<f32>) -> tensor<?xf32>
      %falseOutput_53, %trueOutput_54, %control_55 = tf_executor.Switch %outputs_29, %outputs_46 : tensor<?xf32> {T = f32, _class = ["loc:@x"], device = ""}
      %outputs_56, %control_57 = tf_executor.island wraps "tf.Mul"(%falseOutput_53, %outputs_40) {device = ""} : (tensor<?xf32>, tensor<f32>) -> tensor<?xf32>
      %output_58, %value_index_59, %control_60 = tf_executor.Merge %outputs_56, %outputs_51 : tensor<?xf32> {N = 2 : i64, T = f32, device = ""}
      %output_61, %control_62 = tf_executor.Enter %output_58 frame "while/while_context" : (tensor<?xf32>) -> (tensor<*xf32>, !tf_executor.control) {T = f32, device = ""}
      %output_63, %value_index_64, %control_65 = tf_executor.Merge %output_61, %output : tensor<*xf32> {N = 2 : i64, T = f32, device = ""}
      %falseOutput_66, %trueOutput_67, %control_68 = tf_executor.Switch %output_63, %output_16 : tensor<*xf32> {T = f32, _class = ["loc:@while/Merge_1"], device = ""}
      %output_69, %control_70 = tf_executor.Exit %falseOutput_66 : tensor<*xf32> {T = f32, device = ""}
      %outputs_71, %control_72 = tf_executor.island wraps "tf.Identity"(%output_69) {device = ""} : (tensor<*xf32>) -> tensor<*xf32>
      %outputs_73, %control_74 = tf_executor.island wraps "tf.Identity"(%trueOutput_67) {device = ""} : (tensor<*xf32>) -> tensor<*xf32>
      %outputs_75, %control_76 = tf_executor.island wraps "tf.Mul"(%outputs_73, %outputs_27) {device = ""} : (tensor<*xf32>, tensor<f32>) -> tensor<*xf32>
      tf_executor.NextIteration.Sink[%token] %outputs_75 : tensor<*xf32> {T = f32, device = ""}
      tf_executor.fetch
    }
    return
  }
}
