# It is loaded before all else in the program, so it needs neither libstdc++ nor a sanitizer.
add_compile_options(-fno-exceptions -fno-rtti -fno-threadsafe-statics -fno-sanitize=all)
add_link_options(-fno-sanitize=all LINKER:--as-needed LINKER:-z,now)
add_library(watch_core OBJECT
  judge.cpp monitor.cpp mpi.cpp post.cpp record.cpp start.cpp state.cpp stillness.cpp tasks.cpp)

# exports.cpp explains the two.
foreach(binding eager lazy)
  add_library(watch_${binding} MODULE exports.cpp $<TARGET_OBJECTS:watch_core>)
  set_target_properties(watch_${binding} PROPERTIES PREFIX "" OUTPUT_NAME watch.${binding})
  target_link_libraries(watch_${binding} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS watch_${binding} DESTINATION mpicoll/_core)
endforeach()
target_compile_definitions(watch_lazy PRIVATE MPICOLL_LAZY)
